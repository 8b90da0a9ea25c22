import os

import pytest
import torch

from tests.support import backends

# Triton reads this as it is imported, which nothing has done yet.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=backends.NAMES)
def backend(request):
    """Runs a test on each back end, and fails it if no kernel of that back end was called."""
    with backends.running_on(request.param) as running:
        yield running
    if running.name != "reference" and not request.node.get_closest_marker("may_fall_back"):
        assert running.calls, f"no {running.name} kernel ran"
