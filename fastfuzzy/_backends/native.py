"""What the compiled modules share. They take raw addresses and know nothing of torch."""

import importlib
from types import ModuleType

import torch

# As DType in csrc/launch.h.
DTYPE_CODES = {
    torch.float32: 0,
    torch.float64: 1,
    torch.float16: 2,
    torch.bfloat16: 3,
    torch.bool: 4,
    torch.int64: 5,
    torch.int32: 6,
}


def import_module(name: str, remedy: str) -> ModuleType:
    """Raises a RuntimeError that says why the module is missing and what to do."""
    try:
        return importlib.import_module(f"fastfuzzy.{name}")
    except ModuleNotFoundError:
        problem = "was not built"
    except ImportError as error:
        problem = f"does not load ({error})"
    raise RuntimeError(
        f"its compiled module {problem}. Install {remedy}, then reinstall fastfuzzy; "
        "`pip install -v` shows the build's output"
    )
