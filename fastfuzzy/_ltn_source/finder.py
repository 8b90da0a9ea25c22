"""Finds LTNtorch, without ever importing the TensorFlow package that is also called `ltn`."""

import importlib
import importlib.util
import re
from pathlib import Path
from types import ModuleType

_INSTALL = "Run `pip install LTNtorch==1.0.2`."


def import_ltn() -> ModuleType:
    """Raises an ImportError that says what was found in its place."""
    try:
        spec = importlib.util.find_spec("ltn")
    except ValueError:  # a stand-in in sys.modules
        spec = None
    if spec is None or spec.origin is None:
        raise ImportError(f"LTNtorch is not installed. {_INSTALL}")
    operators = Path(spec.origin).with_name("fuzzy_ops.py")
    source = operators.read_bytes() if operators.is_file() else b""
    if re.search(rb"(?m)^\s*import tensorflow", source):
        raise ImportError(
            f"`ltn` at {spec.origin} is the TensorFlow package, and fastfuzzy works with LTNtorch. "
            f"They share the name, so run `pip uninstall ltn` first. {_INSTALL}"
        )
    if b"import torch" not in source:
        raise ImportError(
            f"`ltn` at {spec.origin} is not LTNtorch. Rename or remove it. {_INSTALL}"
        )
    importlib.import_module("ltn.fuzzy_ops")  # which another `__init__.py` may leave out
    return importlib.import_module("ltn")


def find_ltn() -> ModuleType | None:
    try:
        return import_ltn()
    except ImportError:
        return None
