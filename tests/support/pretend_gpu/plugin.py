"""Importing this installs the pretend GPU. Under pytest it also reports the kernels' number."""

import os

os.environ["TRITON_INTERPRET"] = "0"  # Triton reads it as it is imported

import pytest
import torch._dynamo  # noqa: F401 (it lists torch's functions, which must still be the real ones)

from fastfuzzy._ltn_source.finder import find_ltn
from tests.support.pretend_gpu import card, kernels, operations, runtime, tensors

for part in (runtime, tensors, operations, kernels):
    part.install()
if ltn := find_ltn():
    ltn.device = card.GPU


def pytest_sessionfinish(session):
    if hasattr(session.config, "workeroutput"):
        session.config.workeroutput["kernels"] = [*kernels.compiled]


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    kernels.compiled.update(getattr(node, "workeroutput", {}).get("kernels", ()))


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"A GPU would compile {len(kernels.compiled)} Triton kernels.")
