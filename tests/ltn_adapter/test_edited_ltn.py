"""Code that differs from LTNtorch's is left alone, whether its file was edited or its class."""

import ast
import importlib
import subprocess
import sys
import types
import warnings
from pathlib import Path

import pytest
import torch

import fastfuzzy as ff
from fastfuzzy import _stock
from fastfuzzy._ltn_source import edits, finder, swaps

ltn = pytest.importorskip("ltn")
ops = ltn.fuzzy_ops
# Compiling a copy of LTNtorch warns of its docstrings.
pytestmark = pytest.mark.filterwarnings("ignore:.*invalid escape sequence")

SHIFTED_UP = {"AndProd", "ImpliesReichenbach", "ImpliesGoguen", "AggregPMean"}
SHIFTED_DOWN = {"OrProbSum", "ImpliesReichenbach", "AggregPMeanError"}
GROUNDED = {"Connective", "Quantifier", "Predicate", "Function"}
# An edit to each of these, and the classes whose calls it changes.
REACH = {
    "fuzzy_ops.pi_0": SHIFTED_UP,
    "fuzzy_ops.pi_1": SHIFTED_DOWN,
    "fuzzy_ops.check_values": {"Connective", "Quantifier", "SatAgg"},
    "fuzzy_ops.check_mask": {"AggregMin", "AggregMean", "AggregPMean", "AggregPMeanError"},
    "core.process_ltn_objects": GROUNDED,
    "core.LTNObject.__init__": GROUNDED,
    "core.LTNObject.shape": GROUNDED,
    "core.Quantifier.compute_mask": {"Quantifier"},
    "core.Quantifier.transpose_vars": {"Quantifier"},
    **{path: {path.split(".")[1]} for path in edits.METHODS},
}


@pytest.fixture(autouse=True)
def _unpatched_afterwards(monkeypatch):
    monkeypatch.setattr(ltn, "device", torch.device("cpu"))
    yield
    monkeypatch.undo()
    ff.unpatch_ltn()


def copy_ltn(folder, **changes):
    """Copies the installed package. Each keyword names a module, and changes its source."""
    (folder / "ltn").mkdir()
    for file in Path(ltn.__file__).parent.glob("*.py"):
        source = changes.get(file.stem, str)(file.read_text("utf-8"))
        (folder / "ltn" / file.name).write_bytes(source.encode())


@pytest.fixture
def import_copy(tmp_path, monkeypatch):
    def run(**changes):
        copy_ltn(tmp_path, **changes)
        monkeypatch.syspath_prepend(tmp_path)
        for name in ("ltn", "ltn.core", "ltn.fuzzy_ops"):
            monkeypatch.delitem(sys.modules, name)
        return importlib.import_module("ltn")

    return run


def with_body(path, body):
    """A change of source that gives the function at this path another body."""

    def change(source):
        node = module = ast.parse(source)
        for name in path.split("."):
            node = next(child for child in node.body if getattr(child, "name", None) == name)
        node.body = ast.parse(body).body
        return ast.unparse(module)

    return change


def affected():
    return {path.split(".")[1] for path in edits.METHODS if edits.affecting(path)}


def test_stock_ltntorch_is_patched_in_silence():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        ff.patch_ltn()
        ff.patch_ltn()
    assert ltn.Quantifier.__call__.__module__.startswith("fastfuzzy.")
    assert not affected()


def test_comments_docstrings_layout_and_line_ends_are_no_edits(import_copy):
    def restyled(source):
        module = ast.parse(source)
        for node in ast.walk(module):
            if isinstance(node, ast.FunctionDef):
                node.body[: bool(ast.get_docstring(node))] = ast.parse("'Other words.'").body
        return f"# Do not import tensorflow.\n{ast.unparse(module)}\n".replace("\n", "\r\n")

    import_copy(core=restyled, fuzzy_ops=restyled)
    assert finder.import_ltn() is not ltn
    assert not affected()


@pytest.mark.parametrize(
    "path", ["fuzzy_ops.pi_1", "fuzzy_ops.AndMin.__call__", "core.Quantifier.compute_mask"]
)
def test_an_edited_file_affects_only_what_uses_the_edit(import_copy, path):
    module, _, name = path.partition(".")
    import_copy(**{module: with_body(name, "return 0.5")})
    assert affected() == REACH[path]


def test_the_imported_code_counts_and_not_what_the_file_holds_later(import_copy):
    stock = Path(ops.__file__).read_text("utf-8")
    # The edit moves no line, so only the code itself can tell.
    copy = import_copy(fuzzy_ops=lambda source: source.replace("torch.minimum", "torch.fmin"))
    Path(copy.fuzzy_ops.__file__).write_text(stock, "utf-8")
    assert affected() == {"AndMin", "OrLuk", "ImpliesLuk"}


def test_the_same_code_over_other_globals_is_an_edit(monkeypatch):
    monkeypatch.setattr(ops, "pi_0", types.FunctionType(ops.pi_0.__code__, {"eps": 0.5}))
    assert affected() == SHIFTED_UP


@pytest.mark.parametrize("path", REACH)
def test_what_was_replaced_at_run_time_is_kept_and_named(monkeypatch, path):
    stock = swaps.find(path)
    monkeypatch.setattr(f"ltn.{path}", lambda *arguments: stock(*arguments))
    before = {method: swaps.find(method) for method in edits.METHODS}
    with pytest.warns(RuntimeWarning, match=f"LTNtorch 1.0.2: ltn.{path}.$") as caught:
        ff.patch_ltn()
    (warning,) = caught
    assert warning.filename == __file__
    assert set(str(warning.message).split(": ")[1].split(".")[0].split(", ")) == REACH[path]
    changed = {method.split(".")[1] for method in before if swaps.find(method) != before[method]}
    assert changed
    assert not changed & REACH[path]


@pytest.mark.parametrize(
    ("path", "edit"),
    [
        ("pi_0", lambda x: x / 2),
        ("AndProd.__call__", lambda self, x, y: x * y / 4),
        ("AggregPMeanError.__call__", lambda self, xs, dim: xs.amax(dim)),
        ("pi_1", lambda x: x / 2),
    ],
)
def test_edited_operators_give_their_own_values(monkeypatch, path, edit):
    a, b = torch.rand(2, 5)
    both, mean = ops.AndProd(), ops.AggregPMeanError()

    def in_a_formula():
        body = (ff.atom(a, "x") & ff.atom(b, "x")).under(ff.Logic(and_op=both))
        return ff.forall("x", body, aggregator=mean).value

    before = in_a_formula()
    monkeypatch.setattr(f"ltn.fuzzy_ops.{path}", edit)
    expected = mean(both(a, b), dim=0)
    assert not torch.isclose(expected, before)
    torch.testing.assert_close(in_a_formula(), expected)
    with pytest.warns(RuntimeWarning, match=path):
        ff.patch_ltn()
    body = ltn.Connective(both)(ltn.LTNObject(a, ["x"]), ltn.LTNObject(b, ["x"]))
    found = ltn.Quantifier(mean, "f")(ltn.Variable("x", a), body).value
    torch.testing.assert_close(found, expected)


@pytest.mark.slow
def test_the_compiler_gets_the_same_verdicts(monkeypatch):
    def rule(a):
        body = (ff.atom(a, "x") & ff.atom(a, "x")).under(logic)
        return ff.forall("x", body, aggregator=mean).value

    logic, mean, a = ff.Logic(and_op=ops.AndProd()), ops.AggregPMeanError(), torch.rand(5)
    compiled = torch.compile(rule, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(a), rule(a))
    monkeypatch.setattr(ops, "pi_0", lambda x: x / 2)
    torch.compiler.reset()
    torch.testing.assert_close(compiled(a), mean(a * a / 4, dim=0))


def test_an_added_class_is_not_taken_for_ours_of_that_name(import_copy):
    added = "\nclass AggregMax(AggregationOperator):\n    def __call__(self, xs, dim): return xs\n"
    copy = import_copy(fuzzy_ops=lambda source: source + added)
    assert _stock.identify(copy.fuzzy_ops.AggregMax()) is None
    assert _stock.identify(copy.fuzzy_ops.AggregMin()).name == "AggregMin"


def test_a_method_that_was_replaced_after_the_patch_outlives_it():
    stock = ops.AndProd.__call__
    ff.patch_ltn()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ops.AndProd, "__call__", lambda self, x, y: "mine")
        with pytest.warns(RuntimeWarning, match="unfused: AndProd. "):
            ff.patch_ltn()
        ff.unpatch_ltn()
        assert ops.AndProd()(0, 0) == "mine"
    ff.unpatch_ltn()
    assert ops.AndProd.__call__ is stock


PROGRAM = """
import sys
sys.path.insert(0, sys.argv[1])
import fastfuzzy as ff, ltn, torch

ff.patch_ltn()
both, half = ltn.Connective(ltn.fuzzy_ops.AndProd()), ltn.LTNObject(torch.tensor(0.5), [])
print(ff.fuzzy_ops.SatAgg(ff.fuzzy_ops.AggregMin())(both(half, half)).item())
print(ltn.Connective.__call__.__module__.split(".")[0])
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("removed", "kept_by", "named"),
    [
        ("ConnectiveOperator", "ltn", "ltn.fuzzy_ops.BinaryConnectiveOperator"),
        ("ImpliesGoguen", "fastfuzzy", "unfused: AndProd, ImpliesGoguen. "),
    ],
)
def test_a_copy_that_lacks_classes_imports_and_runs_its_own_code(tmp_path, removed, kept_by, named):
    def renamed(source):
        return source.replace(removed, "Renamed")

    edited = with_body("AndProd.__call__", "return x * y / 2")
    copy_ltn(tmp_path, core=renamed, fuzzy_ops=lambda source: renamed(edited(source)))
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM, tmp_path],
        capture_output=True,
        text=True,
        cwd=Path(ff.__file__).parents[1],
    )
    assert done.stdout.split() == ["0.125", kept_by], done.stderr
    assert done.stderr.count("patch_ltn left") == 1
    assert named in done.stderr
