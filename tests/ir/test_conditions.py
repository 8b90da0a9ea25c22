"""Programs with conditions, against Python's own integers and plain torch."""

import dataclasses
import itertools
import math
import operator
import random

import pytest
import torch

from fastfuzzy._ir import domain, text, transforms
from fastfuzzy._ir.builder import Builder
from fastfuzzy._ir.gradient import gradient
from fastfuzzy._ir.program import (
    EXP_OF_MEAN,
    MAXIMUM,
    POWER_MEAN,
    SUM,
    Derivation,
    Input,
    Output,
    Program,
    Reducer,
    Step,
)
from fastfuzzy._plan import planner
from fastfuzzy._runtime import executor, strategies
from tests.support.backends import CPU_NAMES
from tests.support.oracle import assert_gradient, assert_value, uniform

# The hand-written CUDA kernels decline conditions.
on_each_general_backend = pytest.mark.parametrize(
    "backend", ["reference", *CPU_NAMES, "triton"], indirect=True
)
LEAST, MOST, P, EMPTY = -(2**63), 2**63 - 1, 3.0, 0.25
ARITHMETIC = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": lambda a, b: a // (b or 1),
    "%": lambda a, b: a % (b or 1),
}
COMPARISONS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
LOGIC = {"&": lambda a, b: bool(a and b), "|": lambda a, b: bool(a or b), "~": operator.not_}
IN_PYTHON = {**ARITHMETIC, **COMPARISONS, **LOGIC}


def wrapped(number):
    return (number - LEAST) % 2**64 + LEAST


class Case:
    """A term is an integer, a tuple of an op and terms, or the name of one of the tensors."""

    def __init__(self, backend, sizes, dtype=torch.float64, **tensors):
        """Each tensor comes with its axes. Each axis has a variable: x, y and then z."""
        self.backend, self.sizes, self.dtype = backend, sizes, dtype
        variables = {"xyz"[axis]: (torch.arange(size), (axis,)) for axis, size in enumerate(sizes)}
        self.known, self.b, self.conditions = {**variables, **tensors}, Builder(), []
        self.tensors, self.numbers = [], {}

    def input(self, name):
        if name not in self.numbers:
            tensor, axes = self.known[name]
            self.tensors.append(tensor.to(self.backend.device))
            in_range = not tensor.isnan().any()
            self.numbers[name] = self.b.add_input(Input(axes, tensor.dtype, in_range))
        return self.numbers[name]

    def atom(self, name, *axes):
        if name not in self.known:
            sizes = [self.sizes[axis] for axis in axes]
            self.known[name] = uniform(self.backend, *sizes, dtype=self.dtype, low=0.1), axes
        return self.b.load(self.input(name))

    def condition(self, term):
        steps = []

        def write(term):
            if isinstance(term, tuple):
                steps.append(Step(term[0], tuple(map(write, term[1:]))))
            elif isinstance(term, str):
                steps.append(Step("load", (), (self.input(term),)))
            else:
                steps.append(Step("integer", (), (term,)))
            return len(steps) - 1

        write(term)
        self.conditions.append(tuple(steps))
        return len(self.conditions) - 1

    def spread(self, name):
        tensor, axes = self.known[name]
        tensor = tensor.cpu().permute([axes.index(axis) for axis in sorted(axes)])
        shape = [size if axis in axes else 1 for axis, size in enumerate(self.sizes)]
        tensor = tensor.double() if tensor.is_floating_point() else tensor
        return tensor.reshape(shape).expand(self.sizes)

    def truths(self, term):
        def values(term):
            if isinstance(term, tuple):
                return [wrapped(n) for n in map(IN_PYTHON[term[0]], *map(values, term[1:]))]
            if isinstance(term, str):
                return self.spread(term).flatten().tolist()
            return [term] * math.prod(self.sizes)

        return torch.tensor(values(term)).reshape(self.sizes) != 0

    def program(self, value, kept, kind=SUM, guard=None, edges=None):
        """`edges` are the tuples of the first two axes."""
        guard, sparse = None if guard is None else self.condition(guard), None
        if edges is not None:
            self.tensors.append(edges.int().to(self.backend.device))
            source = self.b.add_input(Input((), torch.int32, is_index=True))
            tuples = domain.Expression(domain.RELATION, ("x", "y"), (), source)
            sparse = domain.Domain(tuples, ("x", "y", None)[: len(self.sizes)])
        return Program(
            len(self.sizes),
            self.dtype,
            tuple(self.b.inputs),
            tuple(self.b.steps),
            (Output(value, kept, self.dtype),),
            Reducer(kind, 0.125 if kind == POWER_MEAN else 0, empty=EMPTY),
            domain=sparse,
            conditions=tuple(self.conditions),
            guard=guard,
        )

    def compare(self, found, expected, orders=2):
        atoms = [tensor for tensor in self.tensors if tensor.requires_grad]
        assert found.shape == expected.shape
        assert_value(self.backend, found, expected)
        pair = [found], [expected]
        for _ in range(orders):
            targets = [sum((each * each + each).sum() for each in side) for side in pair]
            pair = [torch.autograd.grad(target, atoms, create_graph=True) for target in targets]
            for gradients in zip(*pair, strict=True):
                assert_gradient(self.backend, *gradients)


def reduced(values, counts, kept, kind):
    """Along a last axis of size 1 too, since torch reads no axes as all of them."""
    values, counts = torch.where(counts, values, 0.5)[..., None], counts[..., None]
    dims = [dim for dim in range(values.dim()) if dim not in kept]
    if kind == SUM:
        return (values * counts).sum(dims)
    n = counts.sum(dims)
    if kind == MAXIMUM:
        result = torch.where(counts, values, -1).amax(dims)
    elif kind == EXP_OF_MEAN:
        result = ((values * counts).sum(dims) / n.clamp_min(1)).exp()
    else:
        powers = ((0.875 * values + 0.125) ** P * counts).sum(dims)
        result = torch.where(n > 0, powers / n.clamp_min(1), 1) ** (1 / P)
    return torch.where(n > 0, result, EMPTY)


def check_rule(case, kept, kind, guard, test, edges=None, orders=2):
    """The body is A(x, y) B(y), halved where the test fails."""
    b, counts = case.b, case.truths(1 if guard is None else guard)
    value = b("and", case.atom("A", 0, 1), case.atom("B", 1), 0.0)
    values = case.spread("A") * case.spread("B")
    if test is not None:
        value = b("multiply", value, b("lo", b("holds", case.condition(test)), 0.5))
        values = values * (0.5 + 0.5 * case.truths(test))
    if edges is not None:
        listed = torch.zeros(case.sizes, dtype=torch.bool)
        listed[tuple(edges)] = True
        counts &= listed
    program = case.program(value, kept, kind, guard, edges)
    (found,) = executor.apply(program, case.tensors, P)
    case.compare(found, reduced(values, counts, kept, kind), orders)
    assert all(each.conditions for each in case.backend.programs if each.domain == program.domain)


SMALL = [0, 1, -1, 2, -2, 3, 7, -7, 2**30 - 1, -(2**30)]
HUGE = [*SMALL, 2**31, -(2**31), 2**53 + 1, 2**62 + 3, MOST - 1, MOST, LEAST + 1, LEAST]


@on_each_general_backend
@pytest.mark.parametrize("numbers", [SMALL, HUGE], ids=["small", "huge"])
@pytest.mark.parametrize("op", [*ARITHMETIC, *COMPARISONS])
def test_each_op_gives_what_python_does(backend, op, numbers):
    """On a row and a column, either way round, and on a whole table."""
    line, size = torch.tensor(numbers), len(numbers)
    answers = torch.tensor([[wrapped(IN_PYTHON[op](a, b)) for b in numbers] for a in numbers])
    for left, right in [((0,), (1,)), ((1,), (0,)), ((0, 1), (1,))]:
        first = line if len(left) == 1 else line[:, None].repeat(1, size)
        tensors = {"a": (first, left), "b": (line, right), "c": (answers, (left[0], *right))}
        case = Case(backend, (size, size), torch.float32, **tensors)
        holds = case.b("holds", case.condition(("==", (op, "a", "b"), "c")))
        (found,) = executor.apply(case.program(holds, (0, 1)), case.tensors)
        assert found.tolist() == [[1.0] * size] * size


@on_each_general_backend
@pytest.mark.parametrize("number", [-1, 2**32, -(2**32) - 1, 2**53 + 1, MOST, LEAST])
def test_an_integer_keeps_every_digit(backend, number):
    near = torch.tensor([wrapped(number + offset) for offset in (-1, 0, 1, 2**32)])
    case = Case(backend, (4,), near=(near, (0,)))
    holds = case.b("holds", case.condition(("==", "near", number)))
    assert executor.apply(case.program(holds, (0,)), case.tensors)[0].tolist() == [0, 1, 0, 0]


@on_each_general_backend
@pytest.mark.parametrize("is_sparse", [False, True], ids=["dense", "sparse"])
@pytest.mark.parametrize("kept", [(), (0,), (1,), (0, 1)], ids=str)
@pytest.mark.parametrize("kind", [SUM, POWER_MEAN, MAXIMUM, EXP_OF_MEAN])
def test_a_guard_acts_as_a_mask(backend, kind, kept, is_sparse):
    """The first row and the last columns are empty, and NaN stands wherever the guard fails."""
    guard, case = (">", "x", "y"), Case(backend, (7, 19))
    table = torch.where(case.truths(guard), 0.1 + torch.rand(7, 19).double(), math.nan)
    hidden = backend.tensor(table, torch.float64)
    case.known["A"] = hidden, (0, 1)
    value = case.b("and", case.atom("A", 0, 1), case.atom("B", 1), 0.0)
    counts = case.truths(guard) & (torch.rand(7, 19) < (0.7 if is_sparse else 1))
    edges = (counts | ~case.truths(guard)).nonzero().T if is_sparse else None
    (found,) = executor.apply(case.program(value, kept, kind, guard, edges), case.tensors, P)
    values = case.spread("A").nan_to_num() * case.spread("B")
    case.compare(found, reduced(values, counts, kept, kind), 1 if backend.interpreted else 2)
    assert not torch.autograd.grad(found.sum(), hidden)[0].cpu()[~counts].any()


@on_each_general_backend
@pytest.mark.slow_when_interpreted
@pytest.mark.parametrize(
    "sizes", [(3, 4500), (1100, 5), (300, 40), (33, 2, 37), (2, 3, 600)], ids=str
)
@pytest.mark.parametrize("kept", [(0,), (1,)], ids=str)
@pytest.mark.parametrize("kind", [POWER_MEAN, MAXIMUM, SUM])
def test_long_ragged_and_tiled_runs(backend, kind, kept, sizes):
    """Only a condition reads the third axis."""
    known = (torch.rand(sizes[1], 2 * sizes[0]) < 0.8)[:, ::2], (1, 0)
    case = Case(backend, sizes, torch.float32, known=known)
    last = "xyz"[len(sizes) - 1]
    guard, test = ("&", ("!=", "x", last), "known"), ("<", ("%", ("+", "x", "y"), 3), 2)
    if kind == SUM:  # the tolerances are for values up to 1
        kept, guard = (0, 1), ("&", guard, ("==", last, 1) if last == "z" else 1)
    check_rule(case, kept, kind, guard, test, orders=1)


@on_each_general_backend
@pytest.mark.parametrize(
    "guard", [("<", "x", 2), ("<", "y", 30), ("<", 1, 2), ("~", "flag")], ids=str
)
@pytest.mark.parametrize("kept", [(0,), (1,)], ids=str)
def test_a_condition_that_is_the_same_along_an_axis(backend, guard, kept):
    case = Case(backend, (5, 41), flag=(torch.tensor(False), ()))
    check_rule(case, kept, POWER_MEAN, guard, ("~", guard) if kept == (0,) else guard, orders=1)


def random_term(rng, depth):
    if not depth or rng.random() < 0.2:
        return rng.choice(["x", "y", "z", "f", "g", rng.randint(-4, 4), rng.choice(HUGE)])
    return rng.choice([*ARITHMETIC]), random_term(rng, depth - 1), random_term(rng, depth - 1)


def random_condition(rng, depth):
    if not depth:
        comparison = rng.choice([*COMPARISONS]), random_term(rng, 2), random_term(rng, 1)
        return comparison if rng.random() < 0.8 else "known"
    op = rng.choice([*LOGIC])
    return op, *[random_condition(rng, depth - 1) for _ in range(1 if op == "~" else 2)]


def random_case(backend, rng, depth):
    """With a guard and a test, each of which holds at some points and fails at others."""
    x, y, z = sizes = rng.randint(2, 9), rng.choice([3, 17, 40]), rng.randint(2, 5)
    f, g = torch.randint(-9, 9, (z, 2 * x))[:, ::2], torch.randint(-9, 9, (3 * y,))[1::3]
    case = Case(backend, sizes, f=(f, (2, 0)), g=(g, (1,)), known=(torch.rand(y, x) < 0.5, (1, 0)))
    case.input("z")
    conditions = (random_condition(rng, depth) for _ in itertools.count())
    mixed = (each for each in conditions if 0.3 < case.truths(each).double().mean() < 0.9)
    return case, next(mixed), next(mixed)


@on_each_general_backend
@pytest.mark.parametrize("seed", range(16))
def test_random_conditions(backend, seed):
    rng = random.Random(seed)
    case, guard, test = random_case(backend, rng, 2)
    edges = (torch.rand(case.sizes[:2]) < 0.7).nonzero().T if seed % 2 else None
    kept = tuple([axis for axis in range(3) if rng.random() < 0.4])
    guard = None if seed % 8 >= 6 else guard
    check_rule(
        case, kept, POWER_MEAN, guard, test, edges, 1 if backend.interpreted and seed > 1 else 2
    )


@pytest.mark.parametrize("backend", ["reference", *CPU_NAMES], indirect=True)
@pytest.mark.parametrize("is_sparse", [False, True], ids=["dense", "sparse"])
def test_conditions_of_hundreds_of_steps(backend, is_sparse):
    case, guard, test = random_case(backend, random.Random(0), 7)
    edges = (torch.rand(case.sizes[:2]) < 0.7).nonzero().T if is_sparse else None
    check_rule(case, (0,), POWER_MEAN, guard, test, edges)
    assert sum(map(len, case.conditions)) > 400


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
def test_a_tape_and_a_sparse_mean_read_the_integers_at_each_call(backend):
    for edges in (None, torch.ones(4, 6).nonzero().T):
        case = Case(backend, (4, 6), limit=(torch.tensor([1, 2, 3, 4]), (0,)))
        guard = ("<", "y", "limit")
        program = case.program(case.atom("A", 0, 1), (0,), POWER_MEAN, guard, edges)
        for _ in range(4):
            expected = reduced(case.spread("A"), case.truths(guard), (0,), POWER_MEAN)
            case.compare(executor.apply(program, case.tensors, P)[0], expected, orders=1)
            case.known["limit"][0].add_(1)
    assert backend.replays


def chain(backend, guard, test, kept=(), sizes=(6, 7, 5), hides_a_nan=False):
    """not A(x, y) and B(y, z), with a test as one more conjunct."""
    case = Case(backend, sizes)
    if hides_a_nan:
        table = torch.where(case.truths(guard).any(2), torch.rand(sizes[:2]).double(), math.nan)
        case.known["A"] = backend.tensor(table, torch.float64), (0, 1)
    b = case.b
    first = b("and", b("not", case.atom("A", 0, 1)), case.atom("C", 0), 0.0)
    value = b(
        "and", b("and", first, case.atom("B", 1, 2), 0.0), b("holds", case.condition(test)), 0.0
    )
    values = (1 - case.spread("A").nan_to_num()) * case.spread("C") * case.spread("B")
    expected = reduced(values * case.truths(test), case.truths(guard or 1), kept, POWER_MEAN)
    return case, case.program(value, kept, POWER_MEAN, guard), expected


def apply(program, tensors, p, request):
    return executor.apply(program, tensors, p, request)


@pytest.mark.parametrize("backend", ["reference", "cpu"], indirect=True)
@pytest.mark.parametrize(
    "guard", [None, (">", "x", "z"), ("<", "y", 4), ("!=", "x", ("+", "y", "z"))], ids=str
)
@pytest.mark.parametrize("kept", [(), (0,), (0, 1)], ids=str)
def test_conditions_are_contracted(backend, guard, kept):
    case, program, expected = chain(backend, guard, ("!=", "y", "z"), kept)
    plan = planner.plan_for(program, case.tensors, P, backend.name, planner.CONTRACTION)
    case.compare(strategies.follow(plan, apply, program, case.tensors, P, backend.name), expected)


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
@pytest.mark.parametrize("hides_a_nan", [False, True])
def test_what_a_guard_hides_is_not_computed_ahead(backend, hides_a_nan):
    case, program, expected = chain(
        backend, ("!=", "x", "y"), ("<", "z", "y"), hides_a_nan=hides_a_nan
    )
    parts = planner.hoisting(program, frozenset(range(3)))
    assert len(parts) == (0 if hides_a_nan else 2)
    case.compare(strategies.stream(parts, apply, program, case.tensors, P, "cpu"), expected)


def test_unread_conditions_are_dropped_with_their_inputs():
    inputs = tuple([Input((0,), torch.int64)] * 3)
    conditions = tuple([(Step("load", (), (n,)), Step("<", (0, 0))) for n in range(3)])
    steps = (Step("holds", (), (0,)), Step("holds", (), (1,)))
    outputs = (Output(1, (0,), torch.float32),)
    whole = Program(
        1, torch.float32, inputs, steps, outputs, Reducer(), conditions=conditions, guard=2
    )
    program, operands = transforms.without_unread_inputs(whole)
    assert operands == (1, 2)
    assert str(program).splitlines() == [
        "condition0: c0 = input0[i0]; c1 = <(c0, c0)",
        "condition1: c0 = input1[i0]; c1 = <(c0, c0)",
        "v0 = holds(0)",
        "output0[i0] = v0 where condition1",
    ]


@pytest.mark.parametrize("backend", ["reference"], indirect=True)
def test_conditions_survive_as_text(backend):
    _, program, _ = chain(backend, ("!=", "x", LEAST), ("<", "z", "y"))
    wanted = tuple([spec.dtype.is_floating_point for spec in program.inputs])
    derived = gradient(Derivation(program, wanted, True, (True, False)))
    for original in (program, derived, transforms.batched(derived)):
        copy = text.decode(text.encode(original))
        assert (copy.conditions, copy.guard) == (program.conditions, 1)
        assert vars(dataclasses.replace(copy, derivation=original.derivation)) == vars(original)


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
def test_vmap_over_what_a_guard_reads(backend):
    case = Case(backend, (4, 6), limit=(torch.tensor(0), ()))
    program = case.program(case.atom("A", 0, 1), (0,), POWER_MEAN, ("<", "y", "limit"))
    found = torch.func.vmap(lambda n: executor.apply(program, [*case.tensors[:2], n], P)[0])(
        torch.arange(7)
    )
    rows = [
        reduced(case.spread("A"), case.truths(("<", "y", n)), (0,), POWER_MEAN) for n in range(7)
    ]
    case.compare(found, torch.stack(rows), orders=1)


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
@pytest.mark.parametrize("kind", [SUM, POWER_MEAN])
def test_conditions_compile_into_one_graph(backend, kind):
    torch.compiler.reset()  # or the numbers in which the two programs differ become symbols
    case, guard = Case(backend, (4, 6)), ("!=", ("//", "y", 2), "x")
    program = case.program(case.atom("A", 0, 1), (0,), kind, guard)
    run = torch.compile(
        lambda *tensors: executor.apply(program, tensors, P)[0], fullgraph=True, backend="aot_eager"
    )
    case.compare(run(*case.tensors), reduced(case.spread("A"), case.truths(guard), (0,), kind), 0)
