"""What is worked out once, what shares a launch, and what is never stored."""

import gc
import sys

import pytest
import torch

import fastfuzzy as ff
from fastfuzzy._base import caches
from fastfuzzy._compile import routines
from fastfuzzy._runtime import executables
from fastfuzzy._theory import reading
from tests.support.theories import as_relation, moved
from tests.theories.world import SMOKERS, symbols_for

on_the_cpu = pytest.mark.parametrize("backend", ["cpu"], indirect=True)


def counted(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *given: calls.append(1) or function(*given))
    return calls


@pytest.mark.parametrize("backend", ["cpu", "cpu-portable", "triton"], indirect=True)
def test_a_theory_is_one_autograd_node(backend):
    symbols = moved(symbols_for(*SMOKERS.values()), backend.device)
    result = ff.Theory(SMOKERS)(**{**symbols, "known": as_relation(symbols["known"])})
    leaves = [node.variable for node, _ in result.loss.grad_fn.next_functions if node]
    assert result.value.grad_fn is result.loss.grad_fn
    assert [*map(id, leaves)] == [id(symbols["Friends"]), id(symbols["Smokes"])]


@on_the_cpu
@pytest.mark.parametrize("rule", ["forall x: Has(x, {}) -> ~Has(x, {})", "Has({}, {})"])
def test_rules_that_differ_in_their_indices_share_a_launch(backend, rule):
    table, launches = torch.rand(30, 30, requires_grad=True), []
    for count in (2, 200):
        backend.calls.clear()
        theory = ff.Theory([rule.format(n % 29, n // 7) for n in range(count)])
        theory(Has=table).loss.backward()
        launches.append(backend.calls.total())
    assert launches[0] == launches[1] <= 8


@on_the_cpu
def test_a_new_batch_size_is_neither_read_nor_lowered_nor_planned(backend, monkeypatch):
    theory = ff.Theory([*SMOKERS.values(), "forall x: Ill(x) | Smokes(1)"])

    def step(people):
        theory(**moved(symbols_for(*SMOKERS.values(), "Ill", people=people), "cpu")).loss.backward()

    step(33)
    work = [(reading, "read"), (routines, "_lowered"), (executables, "_template")]
    calls, backend.replays = [counted(monkeypatch, *each) for each in work], 0
    for people in range(34, 44):
        step(people)
    assert (calls, backend.replays) == ([[], [], []], 20)


def test_a_warm_step_takes_few_python_calls():
    theory, tables = ff.Theory(["forall x: A(x) -> B(x)"]), torch.rand(2, 64)
    a, b = (table.requires_grad_() for table in tables)
    files = []
    for _ in range(5):
        files.clear()
        sys.setprofile(lambda frame, event, _: files.append((event, frame.f_code.co_filename)))
        try:
            theory(A=a, B=b).loss.backward()
        finally:
            sys.setprofile(None)
    assert (
        0 < sum(event == "call" and file.startswith(ff.__path__[0]) for event, file in files) <= 25
    )


class Allocations(torch.profiler.profile):
    def __init__(self):
        super().__init__(profile_memory=True)

    def largest(self):
        return max(event.self_cpu_memory_usage for event in self.events())


@on_the_cpu
@pytest.mark.filterwarnings("ignore:.*Profiler")
@pytest.mark.parametrize(
    "rule",
    [
        "forall[p=2.5] x, y where x != y: A(x) -> A(y)",
        "forall x, y where x != y: A(x) -> A(y)",
        "forall x: exists y where f(x) < f(y) + x % 3: A(y)",
        "forall x, y: f(x) == f(y) -> (A(x) <-> A(y))",
        "forall x, y: A(f(x)) & A(f(f(y))) -> A(x)",
    ],
)
def test_terms_cost_no_grid(backend, rule):
    size = 3000
    symbols = {"A": torch.rand(size, requires_grad=True), "f": torch.randint(size, (size,))}
    with Allocations() as allocations:
        ff.Theory([rule])(**{n: s for n, s in symbols.items() if f"{n}(" in rule}).loss.backward()
    assert allocations.largest() < size**2 / 8


def test_the_caches_are_bounded_and_can_be_cleared(monkeypatch):
    def entries():
        return sum(len(table._entries) for table in caches._tables)

    for table in caches._tables:
        monkeypatch.setattr(table, "_budget", 200)
    caches.clear()
    theory, counts = ff.Theory(["forall t < n: A(t)"]), []
    for size in range(1, 400):
        value = float(theory(A=torch.full((size,), 0.5), n=size))
        counts.append(entries())
    assert counts[-1] == counts[-100]
    caches.clear()
    gc.collect()
    assert entries() == 0
    assert float(theory(A=torch.full((size,), 0.5), n=size)) == value
