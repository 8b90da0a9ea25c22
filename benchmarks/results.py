"""Result files, and the tables that are made from them."""

import csv
from pathlib import Path
from typing import NamedTuple

_OURS = "fastfuzzy"


class Row(NamedTuple):
    suite: str
    case: str
    contender: str
    seconds: float | None  # the median; None if memory ran out
    peak_bytes: int | None
    traffic_bytes: int  # the least that must move through memory, where that is the yardstick
    target: str  # how many times faster than this contender fastfuzzy should be
    hardware: str
    versions: str
    date: str


def write(path: Path, rows: list[Row]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    rounded = [row._replace(seconds=row.seconds and float(f"{row.seconds:.4g}")) for row in rows]
    with path.open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([Row._fields, *rounded])


def read(path: Path) -> list[Row]:
    with path.open(newline="") as file:
        rows = [Row(**fields) for fields in csv.DictReader(file)]
    return [
        row._replace(
            seconds=float(row.seconds) if row.seconds else None,
            peak_bytes=int(row.peak_bytes) if row.peak_bytes else None,
            traffic_bytes=int(row.traffic_bytes),
        )
        for row in rows
    ]


def is_ours(row: Row) -> bool:
    return row.contender.split()[0] == _OURS


def by_case(rows: list[Row], suite: str) -> list[tuple[Row, dict[str, Row]]]:
    """Each of our rows, with its rivals on the same case."""
    rows = [row for row in rows if row.suite == suite]
    return [
        (ours, {r.contender: r for r in rows if r.case == ours.case and not is_ours(r)})
        for ours in rows
        if is_ours(ours)
    ]


def ratio(ours: Row, rival: Row) -> float:
    """The rival's time over ours, byte for byte where both state their traffic."""
    per_byte = ours.traffic_bytes / rival.traffic_bytes if rival.traffic_bytes else 1
    return rival.seconds / ours.seconds * per_byte


def _figure(value: float) -> str:
    return f"{float(f'{value:.3g}'):,g}"


def _mebibytes(row: Row | None) -> str:
    return "" if row is None or row.peak_bytes is None else f"{row.peak_bytes / 2**20:,.0f}"


def _comparison(ours: Row, rival: Row | None) -> str:
    if rival is None or ours.seconds is None:
        return ""
    if rival.seconds is None:
        return "out of memory"
    reached = ratio(ours, rival)
    verdict = ", **missed**" if rival.target and reached < float(rival.target) else ""
    return f"{_figure(reached)}x" + (f" ({rival.target}{verdict})" if rival.target else "")


def table(rows: list[Row], suite: str) -> str:
    """Markdown: our time, each rival's as a multiple of it with the target, and peak memory."""
    cases = by_case(rows, suite)
    rivals = list(dict.fromkeys(name for _, others in cases for name in others))
    yardstick = "LTNtorch" if "LTNtorch" in rivals or not rivals else rivals[0]
    lines = [
        ["Case", "ms", *rivals, "MiB", f"{yardstick}'s MiB"],
        ["---"] + ["--:"] * (len(rivals) + 3),
    ]
    for ours, others in cases:
        lines.append(
            [
                ours.case + ours.contender.removeprefix(_OURS).replace(" ", ": "),
                "out of memory" if ours.seconds is None else _figure(ours.seconds * 1e3),
                *[_comparison(ours, others.get(name)) for name in rivals],
                _mebibytes(ours),
                _mebibytes(others.get(yardstick)),
            ]
        )
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
