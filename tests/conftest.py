import os
import tempfile

import pytest
import torch

from tests.support import backends

# Triton reads this as it is imported, which nothing has done yet.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

# Torch keys its cache of compiled graphs by our version, which stays the same while the code moves.
_COMPILER_CACHE = tempfile.TemporaryDirectory(prefix="fastfuzzy-tests-", ignore_cleanup_errors=True)
os.environ["TORCHINDUCTOR_CACHE_DIR"] = _COMPILER_CACHE.name


def pytest_addoption(parser):
    parser.addoption(
        "--backends",
        help=f"run the tests that take a back end only on these of {','.join(backends.NAMES)}",
    )
    parser.addoption(
        "--native-modules", help="import the compiled modules from this folder instead"
    )


def pytest_configure(config):
    if folder := config.getoption("--native-modules"):
        backends.prefer_modules_in(folder)


def pytest_itemcollected(item):
    is_on_triton = hasattr(item, "callspec") and item.callspec.params.get("backend") == "triton"
    is_interpreted = is_on_triton and not torch.cuda.is_available()
    if is_interpreted and item.get_closest_marker("slow_when_interpreted"):
        item.add_marker(pytest.mark.slow)


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--backends"):
        return
    wanted = config.getoption("--backends").split(",")
    if unknown := sorted(set(wanted) - set(backends.NAMES)):
        raise pytest.UsageError(f"--backends has {unknown}; it takes {backends.NAMES}")

    def is_wanted(item):
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        named = {value for value in parameters.values() if isinstance(value, str)}
        return named.isdisjoint(backends.NAMES) or not named.isdisjoint(wanted)

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=backends.NAMES)
def backend(request):
    """Runs a test on each back end, and fails it if no kernel of that back end was called."""
    with backends.running_on(request.param) as running:
        yield running
    if running.stand_in and request.node.get_closest_marker("tensor_p"):
        running = running.stand_in
    if running.name != "reference" and not request.node.get_closest_marker("may_fall_back"):
        assert running.calls, f"no {running.name} kernel ran"
