"""The ways to run one program: in LTNtorch, under either patch, as a theory and by hand."""

import contextlib
import functools
import importlib
import pkgutil
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import torch

import fastfuzzy as ff
from benchmarks.harness import LTNTORCH, OURS, Step
from benchmarks.results import AS_A_THEORY, BY_HAND, ROWWISE

if TYPE_CHECKING:  # it needs LTNtorch
    from benchmarks.tasks import Program


class Version(NamedTuple):
    make: Callable[..., "Program"]
    context: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext

    def program(self, *sizes: int) -> "Program":
        torch.manual_seed(0)
        return self.make(*sizes)

    def training_step(self, *sizes: int) -> Step:
        model, satisfaction = self.program(*sizes)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.001)

        def step() -> None:
            optimizer.zero_grad()
            (1 - satisfaction()).backward()
            optimizer.step()

        return step


def versions_of(program: str) -> dict[str, Version]:
    """`program` is a module of this package and its function, such as "ordinary.smokers"."""
    original = pkgutil.resolve_name(f"benchmarks.{program}")
    versions = {
        LTNTORCH: Version(original),
        OURS: Version(original, ff.patch_ltn),
        ROWWISE: Version(original, functools.partial(ff.patch_ltn, rowwise=True)),
    }
    for name, module in ((AS_A_THEORY, "as_theories"), (BY_HAND, "by_hand")):
        rewritten = vars(importlib.import_module(f"benchmarks.{module}"))
        if original.__name__ in rewritten:
            versions[name] = Version(rewritten[original.__name__])
    return versions
