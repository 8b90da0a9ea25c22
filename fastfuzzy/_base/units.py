"""Rough amounts, in units that a person can read."""

_MINUTE, _HOUR, _DAY = 60, 3600, 86400
_DURATIONS = {"ms": 1e-3, "s": 1, "min": _MINUTE, "hours": _HOUR, "days": _DAY, "years": 365 * _DAY}
_SIZES = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40, "PiB": 2**50}


def _in_the_largest(amount: float, units: dict[str, float] | dict[str, int]) -> str:
    fitting = [name for name, size in units.items() if size <= amount] or [next(iter(units))]
    rounded = float(f"{amount / units[fitting[-1]]:.2g}")
    return f"{rounded:,.0f} {fitting[-1]}" if rounded >= 10 else f"{rounded:g} {fitting[-1]}"


def duration(seconds: float) -> str:
    return _in_the_largest(seconds, _DURATIONS)


def memory(size: int) -> str:
    return _in_the_largest(size, _SIZES)
