"""Prints how many machine instructions the Triton kernels take for each element. It needs no GPU.

It compiles for an H100 and reads the code: a loop counts as often as it runs, and every branch
counts as taken, except the ways of raising to a power that this p does not use. The share is of
the memory bandwidth that so many instructions leave within reach. It is no measurement.
"""

import inspect
import math
import re
import statistics
import subprocess
import tempfile
import timeit
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import torch
import triton
from torch import Tensor

import fastfuzzy as ff
from fastfuzzy._backends.triton import kernels, maths, tiling
from fastfuzzy._backends.triton.starter import Starter
from fastfuzzy._formula import evaluate
from tests.support import sass
from tests.support.stub_driver import Launched, StubGpu

# An H100 SXM: 132 multiprocessors of 128 lanes at 1.755 GHz, and 3.35 TB/s.
INSTRUCTIONS_PER_BYTE = 132 * 128 * 1.755e9 / 3.35e12
SIDE, BRAIN = 2**14, torch.bfloat16


class Case(NamedTuple):
    shape: tuple[int, ...]
    p: float = 2
    dim: int | None = None
    dtype: torch.dtype = torch.float32


OPERATORS = {
    "float32, whole tensor": Case((SIDE, SIDE)),
    "float32, p = 2.5": Case((SIDE, SIDE), 2.5),
    "bfloat16, whole tensor": Case((SIDE, SIDE), dtype=BRAIN),
    "bfloat16, p = 2.5": Case((SIDE, SIDE), 2.5, dtype=BRAIN),
    "bfloat16, columns": Case((SIDE, SIDE), dim=0, dtype=BRAIN),
    "float32, rows of 10": Case((SIDE**2 // 10, 10), dim=1),
    "float32, rows of 100": Case((SIDE**2 // 100, 100), dim=1),
}


class _Block(NamedTuple):
    """Instructions that run together, from a label or a branch to the next."""

    label: str | None
    instructions: list[str]
    lines: list[int | None]  # in maths.py, for each instruction


def _blocks(cubin: bytes) -> list[_Block]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [
            triton.knobs.nvidia.nvdisasm.path,
            "--print-code",
            "--print-line-info",
            file.name,
        ]
        listing = subprocess.check_output(command, text=True)
    blocks, line = [_Block(None, [], [])], None
    for text in listing.splitlines():
        if text.startswith("$"):  # subroutines for rare cases follow the kernel
            break
        if place := re.search(r'//## File "(.*?)", line (\d+)', text):
            line = int(place[2]) if place[1].endswith("/maths.py") else None
        elif label := re.match(r"(\.L\w+):", text):
            blocks.append(_Block(label[1], [], []))
        elif (found := re.search(r"/\*\w+\*/\s+(.*?) *;", text)) and found[1] != "NOP":
            blocks[-1].instructions.append(found[1])
            blocks[-1].lines.append(line)
            if re.search(r"\bBRA\b", found[1]):
                blocks.append(_Block(None, [], []))
    return [block for block in blocks if block.instructions]


def _unused_lines(p: float) -> set[int]:
    unused = [maths.careful_power]
    unused += [maths.rough_power] if p % 1 == 0 else []
    unused += [maths.whole_power] if p % 1 or p == 2 else []
    sources = [inspect.getsourcelines(function.fn) for function in unused]
    return {first + number for lines, first in sources for number in range(len(lines))}


def _loops(blocks: list[_Block]) -> list[range]:
    """Those that load, from the outermost to the innermost."""
    places = {block.label: place for place, block in enumerate(blocks)}
    loops = []
    for place, block in enumerate(blocks):
        target = re.search(r"BRA.*`\((\S+)\)", block.instructions[-1])
        if target and places[target[1]] <= place:
            loop = range(places[target[1]], place + 1)
            if any("LDG" in text for each in loop for text in blocks[each].instructions):
                loops.append(loop)
    return sorted(loops, key=len, reverse=True)


def executed(launch: Launched, p: float) -> float:
    """By all threads of a launch together."""
    blocks, unused = _blocks(launch.kernel.asm["cubin"]), _unused_lines(p)
    tiles = launch.arguments["col_tiles"] / launch.arguments["splits"]
    runs = [1.0] * len(blocks)
    chains = math.ceil(tiles / kernels.CHAIN.value)
    for loop, count in reversed([*zip(reversed(_loops(blocks)), (tiles, chains), strict=False)]):
        runs[loop.start : loop.stop] = [count] * len(loop)
    per_thread = sum(
        count * len(block.instructions)
        for block, count in zip(blocks, runs, strict=True)
        if 2 * sum(line in unused for line in block.lines) <= len(block.lines)
    )
    return per_thread * launch.blocks * tiling.THREADS


def counts(gpu: StubGpu, function: Callable[[Tensor], Tensor], x: Tensor, p: float) -> list[float]:
    """Forward's and backward's. The tensors' pages are never touched."""
    with ff.use_backend("triton"):
        result = function(x.requires_grad_())
        forward = gpu.take_launches()
        torch.autograd.grad(result, x, torch.empty_like(result))
    return [sum(executed(each, p) for each in step) for step in (forward, gpu.take_launches())]


def of_operator(gpu: StubGpu, case: Case) -> tuple[float, float, float]:
    """Forward's and backward's for each element, and the share of the bandwidth."""
    x = torch.empty(case.shape, dtype=case.dtype)
    forward, backward = counts(gpu, lambda x: ff.pmean_error(x, case.p, case.dim), x, case.p)
    moved = x.nbytes, 2 * x.nbytes
    needed = sum(map(max, moved, (n / INSTRUCTIONS_PER_BYTE for n in (forward, backward))))
    return forward / x.numel(), backward / x.numel(), sum(moved) / needed


def of_transitivity(gpu: StubGpu, size: int, p: float) -> list[float]:
    def rule(r: Tensor) -> Tensor:
        xy, yz, xz = (ff.atom(r, names, check=False) for names in ("x y", "y z", "x z"))
        return evaluate.value_of(ff.forall("x y z", (xy & yz).implies(xz), p)._bound, "streaming")

    return [count / size**3 for count in counts(gpu, rule, torch.empty(size, size), p)]


def registers(gpu: StubGpu, case: Case) -> int:
    """The most that a pass over the grid takes."""
    x = torch.empty(case.shape, dtype=case.dtype, requires_grad=True)
    with ff.use_backend("triton"):
        result = ff.pmean_error(x, case.p, case.dim)
        torch.autograd.grad(result, x, torch.empty_like(result))
    passes = [each.kernel for each in gpu.take_launches() if each.arguments["BODY"] is not None]
    return max(sass.of_cubin(kernel.asm["cubin"])["registers"] for kernel in passes)


def launch_microseconds() -> tuple[float, float]:
    """The host's, for a rule of two atoms: with the kept kernel, and with Triton's look-up."""
    a, b = (ff.atom(torch.rand(64), "x") for _ in range(2))
    with ff.use_backend("triton"), mock.patch.object(Starter, "__call__", autospec=True) as spy:
        float(ff.forall("x", a.implies(b)))
    starter, tensors, p = spy.call_args.args
    starter(tensors, p)
    ways = [lambda: starter(tensors, p), lambda: starter._start_afresh((), tensors, None, p)]
    rounds = [[timeit.timeit(way, number=1000) * 1e3 for way in ways] for _ in range(25)]
    kept, looked_up = map(statistics.median, zip(*rounds, strict=True))
    return kept, looked_up


def main() -> None:
    gpu = StubGpu()
    print("A launch takes {:.1f} µs, and {:.1f} through Triton.\n".format(*launch_microseconds()))
    gpu.record()
    print("| Case | Forward | Backward | Share | Registers |\n| --- | --: | --: | --: | --: |")
    for name, case in OPERATORS.items():
        figures = *of_operator(gpu, case), registers(gpu, case)
        print("| {} | {:.0f} | {:.0f} | {:.0%} | {} |".format(name, *figures))
    for size in (256, 1023):
        forward, backward = of_transitivity(gpu, size, 2.5)
        print(f"| transitivity, {size:,}, p = 2.5 | {forward:.0f} | {backward:.0f} |  |  |")


if __name__ == "__main__":
    main()
