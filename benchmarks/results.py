"""Result files, and the tables that are made from them."""

import csv
import itertools
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

WITH_USUAL_PAGES = (
    " with usual pages"  # ends the name of a suite that ran without torch's huge ones
)
_OURS, _LTNTORCH, _SAT_OUT = "fastfuzzy", "LTNtorch", "-"
ROWWISE, AS_A_THEORY, BY_HAND = f"{_OURS} rowwise=True", f"{_OURS} as a theory", "by hand"


class Row(NamedTuple):
    suite: str
    case: str
    contender: str
    seconds: list[float | None]  # for a step in each round. Empty if memory ran out
    peak_bytes: int | None
    traffic_bytes: int  # the least that must move through memory, where that is the yardstick
    target: float | None  # our lead over this rival, or in a row of ours, its lead over LTNtorch
    hardware: str
    versions: str
    date: str


class Figure(NamedTuple):
    """A median, with the 20th and 80th percentiles."""

    low: float
    median: float
    high: float

    @classmethod
    def of(cls, samples: Iterable[float]) -> "Figure":
        values = list(samples)
        if len(values) == 1:
            return cls(*values * 3)
        low, *_, high = statistics.quantiles(values, n=5, method="inclusive")
        return cls(low, statistics.median(values), high)

    def __str__(self) -> str:
        spread = (self.high - self.low) / 2 / self.median
        return f"{float(f'{self.median:.3g}'):,g} ±{spread:.0%}"


def update(path: Path, rows: list[Row]) -> None:
    """Puts one case's rows into a file, in the place of any that it has for that case."""
    cases: dict[tuple[str, str], list[Row]] = {}
    for row in read(path) if path.exists() else []:
        cases.setdefault((row.suite, row.case), []).append(row)
    cases[rows[0].suite, rows[0].case] = rows
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(Row._fields)
        for row in [row for case in cases.values() for row in case]:
            seconds = [_SAT_OUT if each is None else f"{each:.4g}" for each in row.seconds]
            writer.writerow(row._replace(seconds=" ".join(seconds)))


def read(path: Path) -> list[Row]:
    with path.open(newline="") as file:
        rows = [Row(**fields) for fields in csv.DictReader(file)]
    return [
        row._replace(
            seconds=[None if each == _SAT_OUT else float(each) for each in row.seconds.split()],
            peak_bytes=int(row.peak_bytes) if row.peak_bytes else None,
            traffic_bytes=int(row.traffic_bytes),
            target=float(row.target) if row.target else None,
        )
        for row in rows
    ]


def is_ours(row: Row) -> bool:
    return row.contender.split()[0] == _OURS


def title(ours: Row) -> str:
    """The case, and which back end or version of ours ran it."""
    return ours.case + ours.contender.removeprefix(_OURS).replace(" ", ": ", 1)


def by_case(rows: list[Row], suite: str) -> list[tuple[Row, dict[str, Row]]]:
    """Each of our rows, with its rivals on the same case."""
    rows = [row for row in rows if row.suite == suite]
    return [
        (ours, {r.contender: r for r in rows if r.case == ours.case and not is_ours(r)})
        for ours in rows
        if is_ours(ours)
    ]


def ratio(ours: Row, rival: Row) -> Figure:
    """The rival's time over ours in each round, byte for byte where both state their traffic."""
    per_byte = ours.traffic_bytes / rival.traffic_bytes if rival.traffic_bytes else 1
    # If both sit rounds out, they may have hardly any in common.
    latest = itertools.accumulate(ours.seconds, lambda earlier, own: own or earlier)
    rounds = zip(latest, rival.seconds, strict=True)
    return Figure.of(theirs / own * per_byte for own, theirs in rounds if own and theirs)


def milliseconds(row: Row) -> str:
    samples = [seconds * 1e3 for seconds in row.seconds if seconds]
    return str(Figure.of(samples)) if samples else "out of memory"


def mebibytes(row: Row | None) -> str:
    return "" if row is None or row.peak_bytes is None else f"{row.peak_bytes / 2**20:,.0f}"


def _comparison(ours: Row, rival: Row | None, with_target: bool) -> str:
    if rival is None or not ours.seconds:
        return ""
    if not rival.seconds:
        return "out of memory"
    reached = ratio(ours, rival)
    target = rival.target or (ours.target if rival.contender == _LTNTORCH else None)
    if with_target and target:
        return f"{reached} ({'met' if reached.median >= target else 'MISSED'} {target})"
    return cell(reached)


def cell(reached: Figure) -> str:
    """A loss is bold."""
    return f"**{reached}**" if reached.median < 1 else str(reached)


def markdown(lines: list[list[str]]) -> str:
    """A table of a heading and rows, with all but the first column to the right."""
    heading, *rows = lines
    rule = ["---", *["--:"] * (len(heading) - 1)]
    return "\n".join(f"| {' | '.join(line)} |" for line in (heading, rule, *rows))


def table(rows: list[Row], suite: str, with_targets: bool = False) -> str:
    """Markdown: our time, each rival's as a multiple of it with losses in bold, and peak memory."""
    cases = by_case(rows, suite)
    rivals = list(dict.fromkeys(name for _, others in cases for name in others))
    lines = [["Case", "ms", *rivals, "MiB", f"{rivals[0]}'s MiB"]]
    for ours, others in cases:
        lines.append(
            [
                title(ours),
                milliseconds(ours),
                *[_comparison(ours, others.get(name), with_targets) for name in rivals],
                mebibytes(ours),
                mebibytes(others.get(rivals[0])),
            ]
        )
    return markdown(lines)
