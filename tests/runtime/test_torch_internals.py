"""Torch's private names stand in one file, and the package works without any one of them."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from fastfuzzy._base import torch_internals

HOME = Path(torch_internals.__file__)
PRIVATE_NAMES = re.findall(r'_find\(\s*"([\w.]+)"', HOME.read_text())
# Torch itself goes on using the name, so only this package is kept from finding it.
WITHOUT = """
import operator, sys
import pytest, torch

attrgetter = operator.attrgetter
operator.attrgetter = lambda *paths: attrgetter(*[p + "_" * (p == sys.argv[1]) for p in paths])
import fastfuzzy as ff
operator.attrgetter = attrgetter

x = torch.tensor([0.25, 0.75], requires_grad=True)
rule = ff.forall("x", ff.atom(x, "x")).value
gradients = [*torch.autograd.grad(rule, x)[0], *torch.func.grad(ff.pmean_error)(x)]
found = [ff.pmean_error(x), rule, *gradients]
print(*[f"{value.item():.5f}" for value in found])
with pytest.raises(ValueError, match="must lie in"):
    ff.atom(x + 1, "x")
with pytest.raises(RuntimeError, match="changed in place"):
    changed = ff.forall("x", ff.atom(y := x.detach().clone(), "x"))
    y.zero_()
    changed.value
"""


def test_no_other_file_names_anything_private():
    private = re.compile(r"\b(torch|forward_ad)[\w.]*\._(?!_)|(?<!fastfuzzy)\._(version|base)\b")
    files = [path for path in HOME.parents[1].rglob("*.py") if path != HOME]
    assert [path.name for path in files if private.search(path.read_text())] == []
    assert all(map(private.search, ["torch._C._is_tracing()", "tensor._version"]))


@pytest.mark.slow
@pytest.mark.parametrize("missing", PRIVATE_NAMES)
def test_a_missing_name_gives_the_same_numbers_and_errors(missing):
    printed = subprocess.check_output([sys.executable, "-c", WITHOUT, missing], text=True)
    assert printed.split() == ["0.44095", "0.44095", *["0.67074", "0.22364"] * 2]
