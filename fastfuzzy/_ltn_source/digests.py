"""Digests of imported functions, which ignore comments, docstrings and layout.

They are taken from the syntax tree, since bytecode differs between versions of Python.
"""

import ast
import hashlib
import warnings
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from fastfuzzy._base import caches


def digest_of(function: Any, module: ModuleType) -> str | None:
    """The function's digest, or None unless it was compiled from the module's present source."""
    # The same text means something else among other globals.
    if type(function) is not FunctionType or function.__globals__ is not vars(module):
        return None
    return _digest(function.__code__, module)


@caches.memo
def _digest(code: CodeType, module: ModuleType) -> str | None:
    loader: Any = module.__loader__
    try:
        source = loader.get_source(module.__name__) if hasattr(loader, "get_source") else None
        # Looked up by the code itself, as the file may have changed since the import.
        definition = _definitions(module, source).get(code) if source else None
    except (ImportError, SyntaxError):  # the file is gone, or is half edited
        return None
    if definition is None:
        return None
    return hashlib.sha256(_spelt(definition).encode()).hexdigest()[:16]


@caches.memo
def _definitions(module: ModuleType, source: str) -> dict[CodeType, ast.FunctionDef | None]:
    """The code of each function as an import would load it now, with its syntax tree."""
    loader: Any = module.__loader__
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the import has shown them already
        syntax, compiled = ast.parse(source), loader.get_code(module.__name__)
    by_place = {
        (node.name, min([node.lineno, *[each.lineno for each in node.decorator_list]])): node
        for node in ast.walk(syntax)
        if isinstance(node, ast.FunctionDef)
    }
    return {code: by_place.get((code.co_name, code.co_firstlineno)) for code in _nested(compiled)}


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _spelt(node: Any) -> str:
    """Like `ast.dump`, but without the empty fields, of which each Python has its own."""
    if isinstance(node, list):
        return f"[{','.join(_spelt(item) for item in node if not _is_docstring(item))}]"
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = [
        f"{name}={_spelt(value)}"
        for name, value in ast.iter_fields(node)
        if value not in (None, [])
    ]
    return f"{type(node).__name__}({','.join(fields)})"


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
