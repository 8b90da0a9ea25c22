"""Writes a formula's program as the body of a skeleton, one line a step."""

import functools
import hashlib
import linecache
from typing import Any

import triton
import triton.language as tl

from fastfuzzy._backends.program import Body, Code, Step, backward_steps, forward_steps
from fastfuzzy._backends.triton import maths

_LINES = {
    Code.LOAD: "tiles[{tile}]",
    Code.NOT: "1 - v{a}",
    Code.AND: "maths.and_value(v{a}, v{b}, {eps!r}, {slope!r})",
    Code.OR: "maths.or_value(v{a}, v{b}, {eps!r}, {slope!r})",
    Code.SEED: "maths.seed(v{a}, tiles, constants, POWER)",
    Code.PULL: "v{a} * ({slope!r} * maths.lo(v{b}, {eps!r}, {slope!r}))",
    Code.PULL_NEGATED: "-v{a} * ({slope!r} * maths.lo(v{b}, {eps!r}, {slope!r}))",
    Code.ADD: "v{a} + v{b}",
    Code.EMIT: "tl.where(tiles[0], v{a}, 0)",
}


@functools.lru_cache(maxsize=256)
def forward_body(body: Body) -> Any:
    """Its tiles are the guard and the atoms."""
    steps = forward_steps(body)
    return _define("tiles", steps, 1, f"v{len(steps) - 1}")


@functools.lru_cache(maxsize=256)
def backward_body(body: Body, wanted: tuple[bool, ...]) -> Any:
    """Its tiles are the guard, m, s, n, the incoming gradient and the atoms."""
    steps = backward_steps(body, wanted)
    emitted = sorted((step.b, i) for i, step in enumerate(steps) if step.code == Code.EMIT)
    results = "".join(f"v{number}, " for _, number in emitted)
    return _define("tiles, constants, POWER: tl.constexpr", steps, 5, f"({results})")


def _define(parameters: str, steps: tuple[Step, ...], first_atom: int, result: str) -> Any:
    lines = [
        f"v{number} = " + _LINES[code].format(a=a, b=b, eps=eps, slope=1 - eps, tile=first_atom + a)
        for number, (code, a, b, eps) in enumerate(steps)
    ]
    suite = "".join(f"    {line}\n" for line in [*lines, f"return {result}"])
    name = "formula_" + hashlib.sha256(suite.encode()).hexdigest()[:16]
    source, filename = f"def {name}({parameters}):\n{suite}", f"<fastfuzzy {name}>"
    # Triton reads a function's source through `inspect`, which looks here.
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    namespace: dict[str, Any] = {"__name__": __name__, "maths": maths, "tl": tl}
    exec(compile(source, filename, "exec"), namespace)
    return triton.jit(namespace[name])
