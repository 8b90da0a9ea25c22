"""Writes a program's steps as the body of a skeleton, one line a step."""

import hashlib
import linecache
from typing import Any, NamedTuple

import triton
import triton.language as tl

from fastfuzzy._backends.triton import clause_maths, maths
from fastfuzzy._base import caches
from fastfuzzy._ir.conditions import inlined
from fastfuzzy._ir.ops import OPS
from fastfuzzy._ir.program import Program, Step

# Filled with the arguments by position, and the parameters by name. `shift` is eps and 1 - eps,
# and `factor` is the sign with all its digits.
_LINES = {
    "load": "tiles[{tile}]",
    "constant": "tl.full((), {number!r}, DTYPE)",
    "p": "tl.cast(p, DTYPE)",
    "not": "1 - {0}",
    "lo": "maths.lo({0}, {shift})",
    "and": "maths.and_value({0}, {1}, {shift})",
    "or": "maths.or_value({0}, {1}, {shift})",
    "pull": "maths.pull({0}, {1}, {shift}, {factor})",
    "minimum": "maths.minimum({0}, {1})",
    "maximum": "maths.maximum({0}, {1})",
    "residuum": "maths.residuum({0}, {1}, {2}, {held})",
    "gate": "maths.gate({0}, {1}, {2}, {tie}, {sign})",
    "and_luk": "maths.and_luk({0}, {1})",
    "or_luk": "maths.or_luk({0}, {1})",
    "sum_gate": "maths.gate({0}, {side} * ({1} + {2}), {side}, 0.5, {sign})",
    "goguen": "maths.goguen({0}, {1}, {shift}, {is_falsity})",
    "goguen_pull": "maths.goguen_pull({0} * {factor}, {1}, {2}, {shift})",
    "sigmoid": "maths.sigmoid({side} * {0})",
    "log_sigmoid": "maths.log_sigmoid({side} * {0})",
    "log": "tl.log(maths.lo({0}, {shift}))",
    "log_of_pair": "maths.log_of_pair({0}, {1}, {shift})",
    "exp": "tl.exp({0})",
    "not_exp": "maths.not_exp({0})",
    "log_add": "maths.log_add({0}, {1})",
    "log_or": "maths.log_or({0}, {1})",
    "log_not": "maths.log_not({0})",
    "ratio": "maths.ratio({0}, {1})",
    "scale": "{0} * {1}",
    "weight": "maths.weight({0}, {1}, {2}, {3}, {shift}, {sign})",
    "power": "{0} * maths.power(maths.lo({1}, {shift}), {2}, tl.cast(p - {order}, DTYPE))",
    "log_ratio": "maths.log_ratio(maths.lo({0}, {shift}), {1})",
    "add": "{0} + {1}",
    "multiply": "{0} * {1}",
    "divide": "maths.divide({0}, {1})",
    "pow": "maths.any_power({0}, {1} - {order}, {order})",
    "select": "tl.where({0} != 0, {1}, {2})",
    # Conditions
    "read": "tiles[{tile}]",
    "integer": "tl.full((1, 1), {parameters[0]}, tl.int64)",
    "as_integer": "{0}.to(tl.int64)",
    "as_float": "{0}.to(DTYPE)",
    "guard": "{0}",
    "//": "maths.floor_divided({0}, {1})[0]",
    "%": "maths.floor_divided({0}, {1})[1]",
    "~": "{0} == 0",
    **{op: f"{{0}} {op} {{1}}" for op in ("+", "-", "*", "==", "!=", "<", "<=", "&", "|")},
}


class Body(NamedTuple):
    """Its tiles are the mask, and then what each load among the steps reads.

    For a reducer that has a state it returns the value, and then which points count.
    """

    function: Any
    steps: tuple[Step, ...]
    eps: float  # to be passed at launch. Any other is written into the code


def written_shift(eps: float) -> str:
    return f"(tl.full((), {eps!r}, DTYPE), tl.full((), {1 - eps!r}, DTYPE))"


@caches.memo
def body_for(program: Program, outputs: tuple[int, ...]) -> Body:
    """Computes these of the program's outputs."""
    steps, results = inlined(program, outputs)
    lines, tile, passed_eps = ["shift = maths.shift_of(eps, DTYPE)"], 0, None
    counts = "tiles[0]"
    for value, (op, arguments, parameters) in enumerate(steps):
        if op not in _LINES:
            raise NotImplementedError(f"the Triton back end has no op {op!r}")
        named = zip(OPS[op].parameters, parameters, strict=True) if op in OPS else ()
        fields: dict[str, Any] = dict(named, parameters=parameters)
        tile += op in ("load", "read")
        counts = f"v{value}" if op == "guard" else counts
        if (eps := fields.get("eps")) is not None:
            passed_eps = passed_eps or eps or None
            fields["shift"] = "shift" if eps == passed_eps else written_shift(eps)
        fields["factor"] = f"tl.full((), {fields.get('sign')!r}, DTYPE)"
        names = [f"v{argument}" for argument in arguments]
        lines.append(f"v{value} = {_LINES[op].format(*names, tile=tile, **fields)}")
    if program.reducer.has_state:
        result = f"v{{}}, {counts}"
    else:
        result = f"tl.where({counts}, v{{}}, 0), " if program.is_guarded else "v{}, "
    lines.append(f"return ({''.join(map(result.format, results))})")
    return Body(defined(*lines), steps, passed_eps or 0.0)


# By its text, so that programs that differ only in axes, dtypes or eps share their kernels.
@caches.memo
def defined(*lines: str) -> Any:
    suite = "".join(f"    {line}\n" for line in lines)
    name = "body_" + hashlib.sha256(suite.encode()).hexdigest()[:16]
    source = f"def {name}(tiles, p, eps, DTYPE: tl.constexpr):\n{suite}"
    filename = f"<fastfuzzy {name}>"
    # Triton reads a function's source through `inspect`, which looks here.
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    namespace: dict[str, Any] = {"__name__": __name__, "tl": tl}
    namespace.update(maths=maths, clause_maths=clause_maths)
    exec(compile(source, filename, "exec"), namespace)
    return triton.jit(namespace[name])
