"""Launches cases through the real Triton over a stub driver, and prints what came out as JSON.

python -m tests.support.triton_on_a_stub CAPABILITY [CASE ...]
"""

import json
import re
import sys
from unittest import mock

import torch
import triton

import fastfuzzy as ff
from benchmarks import instructions
from fastfuzzy._backends.triton.launch import MAX_STEPS
from fastfuzzy._backends.triton.tiling import LEAN_REGISTERS
from fastfuzzy._formula import evaluate
from fastfuzzy._runtime import engines
from tests.support import sass
from tests.support.stub_driver import AmdCompiler, StubGpu


def describe(launch):
    kernel = launch.kernel
    return {
        **sass.of_cubin(kernel.asm["cubin"]),
        "scalars": [
            str(kind) for name, kind in kernel.src.signature.items() if name in ("p", "eps")
        ],
        "loaded_tiles": re.findall(r"tt\.load .*: tensor<(\d+)x(\d+)x", kernel.asm["ttir"]),
        "index": str(launch.arguments.get("INDEX")),
        "schedule": [launch.arguments.get(name) for name in ("col_tiles", "COLS", "col_count")],
        "is_lean": kernel.metadata.maxnreg == LEAN_REGISTERS,
        "across": launch.arguments.get("ACROSS"),
        "operands": len(launch.arguments["inputs"]) + len(launch.arguments["outputs"]),
        "hash": kernel.hash,
        "narrows": "arith.truncf" in kernel.asm["ttir"],
    }


def values(*shape, dtype=torch.float32):
    # No kernel runs, so the pages are never touched.
    return torch.empty(shape, dtype=dtype, requires_grad=True)


def pmean(x, p, dim, masked=False):
    mask = torch.empty(x.shape, dtype=torch.bool) if masked else None
    return ff.pmean_error(x, p, dim, mask=mask), x


def connective(function, x, y):
    return function(x, y), x, y


def transitivity(size, p, dtype=torch.float32, logic="product", aggregator=None, logits=False):
    r = values(size, size, dtype=dtype)
    xy, yz, xz = (ff.atom(r, names, check=False, logits=logits) for names in ("x y", "y z", "x z"))
    guard = ff.atom(torch.empty(size, size, dtype=torch.bool), "x y")
    formula = ff.forall(
        "x y z", (xy & yz).implies(xz), p, where=guard, aggregator=aggregator
    ).under(logic)
    return evaluate.value_of(formula._bound, "streaming"), r


def chain(atoms):
    tensors = [values(256, 256) for _ in range(atoms)]
    body, *rest = (ff.atom(tensor, "x y", check=False) for tensor in tensors)
    for number, atom in enumerate(rest):
        body = body & atom if number % 2 else body | atom
    return evaluate.value_of(ff.forall("x y", body, 2.5)._bound, "streaming"), *tensors


def clauses(bound, logic, aggregator=None, rows=2**16, dtype=torch.float32, masked=False):
    table = values(rows, 41, dtype=dtype)
    module = ff.Clauses([[-1 - k % 41, 1 + k % 37, 1 + k % 31][: 2 + k % 2] for k in range(243)])
    each = module(ff.atom(table, "x label", check=False), "label")
    guard = ff.atom(torch.empty(243, rows, dtype=torch.bool), "clause x") if masked else None
    return ff.forall(bound, each, where=guard, aggregator=aggregator).under(logic).value, table


def unread_p(case):
    """The case with a learnt p, passed to the kernels as one on a GPU would be."""
    p = torch.tensor(2.5, requires_grad=True)
    with mock.patch.object(engines, "on_the_host", lambda p: p):
        return *case(p), p


def second_derivative():
    result, r = transitivity(256, 2.5)
    return *torch.autograd.grad(result, r, create_graph=True), r


def on_a_graph(bound, classes, p, dtype=torch.float32):
    table, edges = values(1000, classes, dtype=dtype), torch.randint(1000, (2, 5000))
    xc = ff.atom(table, "x c", check=False)
    return ff.forall(
        bound, xc.implies(xc("y c")), p, where=ff.relation(edges, "x y", 1000)
    ).value, table


def with_conditions(quantifier, guard, size=256):
    table, edges = values(size, size), ff.relation(torch.randint(size, (2, 5000)), "x y", size)
    symbols = {"R": ff.atom(table, "x y", check=False), **({"E": edges} if "E" in guard else {})}
    text = f"{quantifier} x, y, z where {guard}: R(x, y) & x < z -> R(y, z)"
    with ff.use_backend("cpu"):  # which can tell that no divisor is 0
        rule = ff.rule(text, **symbols)
    return evaluate.value_of(rule._bound, "streaming"), table


def counted(k, events, side, dtype=torch.float32, masked=False):
    table = values(4096, events, dtype=dtype)
    guard = ff.atom(torch.empty(events, dtype=torch.bool), "d") if masked else None
    return getattr(ff.exactly(k, "d", ff.atom(table, "x d", logits=True), guard), side), table


def in_logarithms(aggregator, dtype=torch.float32):
    table = values(256, 256, dtype=dtype)
    xy = ff.atom(table, "x y", logits="y")
    rule = ff.exists("y", (xy & ~xy("y z")) | xy("z y"), aggregator=aggregator)
    return rule.under("probability").log_value, table


def alone(aggregator, x, dim):
    return aggregator(x, dim), x


MINIMUM, GEOMETRIC = ff.fuzzy_ops.AggregMin(), ff.fuzzy_ops.AggregGeometricMean(stable=False)
GOGUEN = ff.Logic(and_op=ff.fuzzy_ops.AndProd(False), implies_op=ff.fuzzy_ops.ImpliesGoguen())
YAGER = ff.Logic(and_op=ff.fuzzy_ops.AndYager(), implies_op=ff.fuzzy_ops.ImpliesSigmoidal())
SIDE, LONG = 2**13, 2**24
HALF, BRAIN, DOUBLE = torch.float16, torch.bfloat16, torch.float64
CASES = {
    "wide whole": lambda: pmean(values(SIDE, SIDE), 2, None),
    "wide rows masked": lambda: pmean(values(SIDE, SIDE), 2.5, 1, masked=True),
    "wide columns": lambda: pmean(values(SIDE, SIDE), 6, 0),
    "wide whole bfloat16": lambda: pmean(values(SIDE, SIDE, dtype=BRAIN), 2.5, None, masked=True),
    "columns float16": lambda: pmean(values(SIDE, SIDE, dtype=HALF), 2.5, 0, masked=True),
    "wide rows bfloat16": lambda: pmean(values(SIDE, SIDE, dtype=BRAIN), 2, 1),
    "wide rows float64": lambda: pmean(values(SIDE, SIDE, dtype=DOUBLE), 2.5, 1),
    "wide past 2^31": lambda: pmean(values(2**31 + 16, dtype=BRAIN), 2, None),
    "just under 2^31": lambda: pmean(values(2**31 - 16, dtype=BRAIN), 2, None),
    "wide reichenbach": lambda: connective(ff.implies_reichenbach, values(LONG), values(LONG)),
    "wide goguen": lambda: connective(ff.implies_goguen, values(LONG), values(LONG)),
    "wide equiv": lambda: connective(ff.equiv_prod, *[values(LONG, dtype=BRAIN)] * 2),
    "wide or float64": lambda: connective(ff.or_prob_sum, *[values(LONG, dtype=DOUBLE)] * 2),
    "small p": lambda: pmean(values(9, 48, dtype=BRAIN), 0.5, 0),
    "one element": lambda: pmean(values(1), 3, None),
    "short rows": lambda: pmean(values(2**20, 10), 1, 1),
    "rows of 100": lambda: pmean(values(2**17, 100), 2, 1, masked=True),
    "outer and inner axes": lambda: pmean(values(7, 9, 11), 20, (0, 2), masked=True),
    "outer product": lambda: connective(ff.and_prod, values(SIDE * 8, 2)[:, :1], values(48)[::2]),
    "scalar operand": lambda: connective(ff.and_prod, values(), values(5, 3)),
    "formula": lambda: transitivity(256, 2.5),
    "formula of an odd size": lambda: transitivity(255, 2.5),
    "formula float64": lambda: transitivity(12, 2, DOUBLE),
    "lukasiewicz": lambda: transitivity(256, 2, logic="lukasiewicz"),
    "godel, minimum": lambda: transitivity(256, 2, logic="godel", aggregator=MINIMUM),
    "goguen, geometric": lambda: transitivity(256, 2, logic=GOGUEN, aggregator=GEOMETRIC),
    "yager, sigmoidal": lambda: transitivity(256, 2, logic=YAGER),
    "log-sum": lambda: in_logarithms(ff.fuzzy_ops.AggregSum()),
    "log-mean float64": lambda: in_logarithms(ff.fuzzy_ops.AggregPMean(stable=False), DOUBLE),
    "one of nine": lambda: counted(1, 9, "value", BRAIN),
    "count in logarithms": lambda: counted(100, 5000, "log_value", masked=True),
    "logits float64": lambda: transitivity(12, 2, DOUBLE, logits=True),
    "wide minimum": lambda: alone(MINIMUM, values(SIDE, SIDE), None),
    "wide geometric columns": lambda: alone(GEOMETRIC, values(SIDE, SIDE, dtype=BRAIN), 0),
    "edges": lambda: on_a_graph("x y c", 16, 2),
    "neighbours": lambda: on_a_graph("y", 1, 20, HALF),
    "edges float64": lambda: on_a_graph("y", 7, 2.5, DOUBLE),
    "distinct": lambda: with_conditions("forall", "x != y"),
    "quotients, min": lambda: with_conditions("forall[min]", "(x + y) % 7 == z // (y + 1)", 100),
    "edges with a condition": lambda: with_conditions("forall", "E(x, y) & ~(x + z == 5000000000)"),
    "p on the device": lambda: unread_p(lambda p: pmean(values(SIDE, SIDE), p, 1)),
    "formula with p on the device": lambda: unread_p(lambda p: transitivity(256, p)),
    "second derivative": second_derivative,
    "formula at the limit": lambda: chain(MAX_STEPS // 2),
    "60 atoms": lambda: chain(60),
    "200 atoms": lambda: chain(200),
    "clauses": lambda: clauses("x clause", "product"),
    "clauses, small": lambda: clauses("x clause", "product", rows=100, masked=True),
    "clauses, one row": lambda: clauses("clause", "product", GEOMETRIC, rows=1),
    "clauses past 2^31": lambda: clauses("x clause", "lukasiewicz", rows=2**26),
    "each clause, godel": lambda: clauses("x", "godel", MINIMUM, masked=True),
    "each row, float64": lambda: clauses("clause", "godel", dtype=DOUBLE),
}


def three_rules(size, p):
    """Transitivity, `∀x,y F(x,y) ∧ S(x) → S(y)` and `∀x ∃y F(x,y)`."""
    friends, smokes = values(size, size), values(size)
    xy, yz, xz = (ff.atom(friends, names, check=False) for names in ("x y", "y z", "x z"))
    x, y = (ff.atom(smokes, name, check=False) for name in "xy")
    rules = [
        ff.forall("x y z", (xy & yz).implies(xz), p),
        ff.forall("x y", (xy & x).implies(y), p),
        ff.forall("x", ff.exists("y", xy, p), p),
    ]
    return sum(evaluate.value_of(rule._bound, "streaming") for rule in rules), friends, smokes


# Sizes and p that change at every step.
SCHEDULES = {
    "pmean": (pmean, [(values(2000 + 37 * n), 1 + n / 4, None) for n in range(40)]),
    "three rules": (three_rules, [(size, 1 + size % 15 / 2) for size in range(8, 151)]),
}


def second_calls(launches_of):
    """Triton must not look their kernels up again, and they must be launched as before."""

    def plain(value):
        if isinstance(value, tuple):
            return tuple(map(plain, value))
        return "an address" if isinstance(value, torch.Tensor) else value

    def without_addresses(launch):
        operands = launch.arguments["inputs"] + launch.arguments["outputs"]
        named = {**launch.arguments, "inputs": [each[1:] for each in operands], "outputs": None}
        return launch.kernel, launch.blocks, plain(tuple(named.values()))

    x, table = values(2049), values(1000, 16)
    edge = ff.relation(torch.randint(1000, (2, 5000)), "x y", 1000)

    def on_edges():
        xc = ff.atom(table, "x c", check=False)
        return ff.forall("x y c", xc.implies(xc("y c")), where=edge).value, table

    first = [*launches_of(pmean, x[:-1], 2, None), *launches_of(on_edges)]
    with mock.patch.object(triton.JITFunction, "run", side_effect=AssertionError):
        second = [*launches_of(pmean, x[:-1], 2, None), *launches_of(on_edges)]
    misaligned, *_ = launches_of(pmean, x[1:], 2, None)
    earlier = [*map(without_addresses, first)]  # they also counted the tuples
    return {
        "alike": [without_addresses(each) in earlier for each in second],
        "address": second[0].arguments["inputs"][1][0] - x.data_ptr(),
        "misaligned is another": misaligned.kernel is not first[0].kernel,
    }


def main(capability, *names):
    is_amd = capability.startswith("gfx")
    gpu = AmdCompiler(capability) if is_amd else StubGpu(tuple(map(int, capability.split("."))))
    gpu.record()

    def launches_of(case, *arguments):
        with ff.use_backend("triton"):
            result, *inputs = case(*arguments)
            torch.autograd.grad(result, inputs, torch.empty_like(result))
        return gpu.take_launches()

    if names:  # the disassembler no longer knows the oldest cards
        report = [each.kernel.metadata.arch for name in names for each in launches_of(CASES[name])]
    else:
        operators = instructions.OPERATORS.items()
        report = {
            "cases": {name: [*map(describe, launches_of(case))] for name, case in CASES.items()},
            "compilations": {
                name: len({id(each.kernel) for step in steps for each in launches_of(case, *step)})
                for name, (case, steps) in SCHEDULES.items()
            },
            "second calls": second_calls(launches_of),
            "transitivity": sum(instructions.of_transitivity(gpu, 256, 2.5)),
            "shares": {name: instructions.of_operator(gpu, case)[-1] for name, case in operators},
        }
    json.dump(report, sys.stdout)


if __name__ == "__main__":
    main(*sys.argv[1:])
