"""Compiles for sm_90 whatever the real launchers would launch, and prints what came out as JSON.

It needs a process of its own, without the interpreter. A stand-in driver names the target, so the
arguments are specialised exactly as on a GPU, and each launch becomes a compile-only warm-up.
"""

import json
import re
import sys
import tempfile
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

import fastfuzzy as ff
from fastfuzzy._backends import selection
from fastfuzzy._backends.triton.launch import MAX_STEPS, TritonKernels
from fastfuzzy._formula import evaluate
from fastfuzzy._runtime import routing
from tests.support import sass


class CompileOnlyDriver:
    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def describe(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        (facts,) = sass.kernels_in(file.name)
    return {
        **facts,
        "scalars": [str(kernel.src.signature[name]) for name in ("p", "eps")],
        "loaded_tiles": re.findall(r"tt\.load .*: tensor<(\d+)x(\d+)x", kernel.asm["ttir"]),
        "narrows": "arith.truncf" in kernel.asm["ttir"],
    }


def values(*shape, dtype=torch.float32):
    # Nothing is launched, so the pages are never touched.
    return torch.empty(shape, dtype=dtype, requires_grad=True)


def pmean(x, p, dim, masked=False):
    mask = torch.empty(x.shape, dtype=torch.bool) if masked else None
    return ff.pmean_error(x, p, dim, mask=mask), x


def connective(function, x, y):
    return function(x, y), x, y


def transitivity(size, p, dtype=torch.float32):
    r = values(size, size, dtype=dtype)
    xy, yz, xz = (ff.atom(r, names, check=False) for names in ("x y", "y z", "x z"))
    guard = ff.atom(torch.empty(size, size, dtype=torch.bool), "x y")
    formula = ff.forall("x y z", (xy & yz).implies(xz), p, where=guard)
    return evaluate.value_of(formula._node, "streaming"), r


def largest_formula():
    """A chain with as many steps as the back end accepts."""
    tensors = [values(256, 256) for _ in range(MAX_STEPS // 2)]
    body, *rest = (ff.atom(tensor, "x y", check=False) for tensor in tensors)
    for number, atom in enumerate(rest):
        body = body & atom if number % 2 else body | atom
    return evaluate.value_of(ff.forall("x y", body, 2.5)._node, "streaming"), *tensors


def unread_p(case):
    """The case with a learnt p, passed to the kernels as one on a GPU would be."""
    p = torch.tensor(2.5, requires_grad=True)
    with mock.patch.object(routing, "on_the_host", lambda p: p):
        return *case(p), p


def second_derivative():
    result, r = transitivity(256, 2.5)
    return *torch.autograd.grad(result, r, create_graph=True), r


SIDE = 2**13
HALF, BRAIN, DOUBLE = torch.float16, torch.bfloat16, torch.float64
CASES = {
    "wide whole": lambda: pmean(values(SIDE, SIDE), 2, None),
    "wide rows masked": lambda: pmean(values(SIDE, SIDE), 2.5, 1, masked=True),
    "wide columns": lambda: pmean(values(SIDE, SIDE), 6, 0),
    "wide whole bfloat16": lambda: pmean(values(SIDE, SIDE, dtype=BRAIN), 2.5, None, masked=True),
    "wide columns float16": lambda: pmean(values(SIDE, SIDE, dtype=HALF), 2.5, 0, masked=True),
    "wide rows float64": lambda: pmean(values(SIDE, SIDE, dtype=DOUBLE), 2.5, 1),
    "wide past 2^31": lambda: pmean(values(2**31 + 16, dtype=BRAIN), 2, None),
    "wide reichenbach": lambda: connective(ff.implies_reichenbach, values(SIDE), values(SIDE)),
    "wide goguen": lambda: connective(ff.implies_goguen, values(SIDE), values(SIDE)),
    "wide equiv": lambda: connective(ff.equiv_prod, *[values(SIDE, dtype=BRAIN)] * 2),
    "wide or float64": lambda: connective(ff.or_prob_sum, *[values(SIDE, dtype=DOUBLE)] * 2),
    "small p": lambda: pmean(values(9, 48, dtype=BRAIN), 0.5, 0),
    "one element": lambda: pmean(values(1), 3, None),
    "short rows": lambda: pmean(values(SIDE, 10), 1, 1),
    "outer and inner axes": lambda: pmean(values(7, 9, 11), 20, (0, 2), masked=True),
    "outer product": lambda: connective(ff.and_prod, values(SIDE * 8, 2)[:, :1], values(48)[::2]),
    "scalar operand": lambda: connective(ff.and_prod, values(), values(5, 3)),
    "formula": lambda: transitivity(256, 2.5),
    "formula float64": lambda: transitivity(12, 2, DOUBLE),
    "p on the device": lambda: unread_p(lambda p: pmean(values(SIDE, SIDE), p, 1)),
    "formula with p on the device": lambda: unread_p(lambda p: transitivity(256, p)),
    "second derivative": second_derivative,
    "formula at the limit": largest_formula,
}
# A schedule for p and a batch size that changes at every step.
SCHEDULES = {
    "pmean": lambda step: pmean(values(2000 + 37 * step), 1 + step / 4, None),
    "formula": lambda step: transitivity(384 + 16 * step, 1.1 + step),
}


def main():
    triton.runtime.driver.set_active(CompileOnlyDriver())
    launched, run = [], triton.JITFunction.run

    def compile_only(self, *arguments, warmup, **options):
        launched.append(run(self, *arguments, warmup=True, **options))

    triton.JITFunction.run = compile_only
    selection._LOADERS["triton"] = lambda device: TritonKernels()

    def kernels_of(case, *arguments):
        launched.clear()
        result, *inputs = case(*arguments)
        torch.autograd.grad(result, inputs, torch.empty_like(result))
        return list(launched)

    def distinct_so_far(schedule):
        seen = set()
        for step in range(40):
            seen.update(kernel.hash for kernel in kernels_of(schedule, step))
            yield len(seen)

    with ff.use_backend("triton"):
        names = sys.argv[1:] or CASES
        report = {"cases": {n: [describe(k) for k in kernels_of(CASES[n])] for n in names}}
        if not sys.argv[1:]:
            report["distinct"] = {n: list(distinct_so_far(s)) for n, s in SCHEDULES.items()}
    json.dump(report, sys.stdout)


if __name__ == "__main__":
    main()
