"""Compiles for sm_90 whatever the real launchers would launch, and prints what came out as JSON.

It needs a process of its own, without the interpreter. A stand-in driver names the target, so the
arguments are specialised exactly as on a GPU, and each launch becomes a compile-only warm-up.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget

import fastfuzzy as ff
from fastfuzzy._backends import selection


class CompileOnlyDriver:
    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def cuobjdump(option, path):
    command = [triton.knobs.nvidia.cuobjdump.path, option, str(path)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def describe(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        sass, usage = cuobjdump("-sass", file.name), cuobjdump("-res-usage", file.name)
    return {
        "name": kernel.name,
        "wide_loads": len(re.findall(r"LDG\.E\S*\.128", sass)),
        "wide_stores": len(re.findall(r"STG\.E\S*\.128", sass)),
        "atomics": len(re.findall(r"\b(ATOMG?|REDG?)\.", sass)),
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "stack": int(re.search(r"STACK:(\d+)", usage)[1]),
        "scalars": [str(kernel.src.signature[name]) for name in ("p", "eps")],
    }


def values(*shape, dtype=torch.float32):
    # Nothing is launched, so the pages are never touched.
    return torch.empty(shape, dtype=dtype, requires_grad=True)


def pmean(x, p, dim, masked=False):
    mask = torch.empty(x.shape, dtype=torch.bool) if masked else None
    return ff.pmean_error(x, p, dim, mask=mask), x


def connective(function, x, y):
    return function(x, y), x, y


def transitivity(size, p, guarded=False):
    from fastfuzzy._formula import evaluate

    r = values(size, size)
    xy, yz, xz = (ff.atom(r, names, check=False) for names in ("x y", "y z", "x z"))
    guard = ff.atom(torch.empty(size, size, dtype=torch.bool), "x y") if guarded else None
    formula = ff.forall("x y z", (xy & yz).implies(xz), p, where=guard)
    return evaluate.value_of(formula, "streaming"), r


SIDE = 2**13
HALF, BRAIN, DOUBLE = torch.float16, torch.bfloat16, torch.float64
CASES = {
    "wide whole": lambda: pmean(values(SIDE, SIDE), 2, None),
    "wide rows masked": lambda: pmean(values(SIDE, SIDE), 2.5, 1, masked=True),
    "wide columns": lambda: pmean(values(SIDE, SIDE), 6, 0),
    "wide whole bfloat16": lambda: pmean(values(SIDE, SIDE, dtype=BRAIN), 2.5, None, masked=True),
    "wide columns float16": lambda: pmean(values(SIDE, SIDE, dtype=HALF), 2.5, 0, masked=True),
    "wide rows float64": lambda: pmean(values(SIDE, SIDE, dtype=DOUBLE), 2.5, 1),
    "wide past 2^31": lambda: pmean(values(2**31 + 16, dtype=BRAIN), 1, None),
    "wide reichenbach": lambda: connective(ff.implies_reichenbach, values(SIDE), values(SIDE)),
    "wide goguen": lambda: connective(ff.implies_goguen, values(SIDE), values(SIDE)),
    "wide equiv": lambda: connective(ff.equiv_prod, *[values(SIDE, dtype=BRAIN)] * 2),
    "wide or float64": lambda: connective(ff.or_prob_sum, *[values(SIDE, dtype=DOUBLE)] * 2),
    "one element": lambda: pmean(values(1), 3, None),
    "short rows": lambda: pmean(values(SIDE, 10), 2, 1),
    "outer and inner axes": lambda: pmean(values(7, 9, 11), 20, (0, 2), masked=True),
    "broadcast": lambda: connective(ff.and_prod, values(SIDE * 8, 1), values(1, 24)),
    "scalar operand": lambda: connective(ff.and_prod, values(), values(5, 3)),
    "formula": lambda: transitivity(256, 2.5, guarded=True),
}


def main():
    triton.runtime.driver.set_active(CompileOnlyDriver())
    launched, run = [], triton.JITFunction.run

    def compile_only(self, *arguments, warmup, **options):
        launched.append(run(self, *arguments, warmup=True, **options))

    triton.JITFunction.run = compile_only
    from fastfuzzy._backends.triton.launch import TritonKernels

    selection._LOADERS["triton"] = lambda device: TritonKernels()

    def kernels_of(case):
        launched.clear()
        result, *inputs = case()
        torch.autograd.grad(result, inputs, torch.empty_like(result))
        return list(launched)

    def distinct(cases):
        return len({kernel.hash for case in cases for kernel in kernels_of(case)})

    with ff.use_backend("triton"):
        names = sys.argv[1:] or CASES
        report = {"cases": {n: [describe(k) for k in kernels_of(CASES[n])] for n in names}}
        if not sys.argv[1:]:
            steps = range(40)
            report["distinct"] = {
                "pmean": distinct(
                    lambda i=i: pmean(values(2000 + 37 * i), 9 + i / 4, None) for i in steps
                ),
                "formula": distinct(
                    lambda i=i: transitivity(256 + 16 * (i % 8), 1.1 + i, True) for i in steps
                ),
            }
    json.dump(report, sys.stdout)


if __name__ == "__main__":
    main()
