"""Every released name can still be called as it was. signatures.json only ever grows."""

import inspect
import json
from pathlib import Path

import pytest
import torch

import fastfuzzy as ff

RELEASED = json.loads(Path(__file__).with_name("signatures.json").read_text())
SPECIAL_METHODS = ("__init__", "__call__", "__and__", "__or__", "__invert__", "__float__")


def parameters(function):
    """As in a def statement, with a * before each one that must be passed by name."""
    found = []
    for parameter in inspect.signature(function).parameters.values():
        text = str(parameter.replace(annotation=parameter.empty))
        found.append(f"* {text}" if parameter.kind is parameter.KEYWORD_ONLY else text)
    return found


def public_names():
    """The parameters of each callable, and None for anything else."""
    found = {}
    for prefix, module in (
        ("", ff),
        ("fuzzy_ops.", ff.fuzzy_ops),
        ("distributed.", ff.distributed),
    ):
        for name in module.__all__:
            member = getattr(module, name)
            found[prefix + name] = parameters(member) if inspect.isfunction(member) else None
            # The bases are LTNtorch's own where it is installed.
            if inspect.isclass(member) and not name.endswith(("Operator", "LTNObject")):
                found.update(public_members(prefix + name, member))
    return found


def public_members(owner, cls):
    for name, member in inspect.getmembers(cls):
        if (
            issubclass(cls, torch.nn.Module)
            and name in vars(torch.nn.Module).keys() - vars(cls).keys()
        ):
            continue  # torch promises these
        is_function = inspect.isfunction(member)
        if not name.startswith("_") or (name in SPECIAL_METHODS and is_function):
            yield f"{owner}.{name}", parameters(member) if is_function else None


CURRENT = public_names()
del CURRENT["Formula.__init__"]  # `atom`, `forall` and `exists` make formulas


@pytest.mark.parametrize("name", RELEASED)
def test_released_calls_still_bind(name):
    released, current = RELEASED[name], CURRENT[name]
    if released is None:
        assert current is None
        return
    assert current[: len(released)] == released
    assert all("=" in added for added in current[len(released) :])


def test_every_public_name_is_recorded():
    assert CURRENT == RELEASED


def test_fields_of_a_diagnosis():
    report = ff.diagnose(ff.pmean, [0.2, 0.4])
    flags = {"vanishing", "single_passing", "exploding"}
    figures = {"no_gradient_share", "effective_individuals", "largest_gradient"}
    assert {*flags, *figures, "advice"} <= set(vars(report))


def test_fields_of_violations():
    found = ff.violations(ff.forall("x", ff.atom(torch.tensor([0.75, 0.25]), "x")), 1)
    assert (found.truths.tolist(), found.groundings["x"].tolist()) == ([0.25], [1])


def test_members_of_an_ltn_object():
    """signatures.json leaves them out, since the class may be LTNtorch's."""
    value = torch.rand(3)
    made = ff.fuzzy_ops.LTNObject(value=value, var_labels=["x"])
    assert made.value is value
    assert (made.free_vars, made.shape()) == (["x"], (3,))


def test_members_of_a_theorys_result():
    result = ff.Theory(["A"])(A=torch.tensor(0.5))
    public = {name for name in dir(result) if name[0] != "_"}
    assert public == {"value", "loss", "log_value", "truths", "rules"}
