"""One rank of the distributed tests: python -m tests.support.ranks RANK RANKS FOLDER.

Every rank builds the whole batch from one seed, so each can work out the right answer alone.
"""

import copy
import datetime
import json
import math
import os
import sys
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import fastfuzzy as ff
from fastfuzzy._ltn_source.finder import find_ltn
from tests.support import backends
from tests.support.both_ways import assert_same

TIMEOUT = datetime.timedelta(seconds=30)


def shard(tensor, uneven=(7, 40)):
    return tensor.tensor_split(uneven[: dist.get_world_size() - 1])[dist.get_rank()]


def compare(name, x, cuts=(7, 40), mask=None, tolerance=1e-5, **options):
    whole = x.double().requires_grad_()
    with ff.use_backend("reference"):
        expected = getattr(ff, name)(whole, mask=mask, **options)
    weights = torch.rand(expected.shape)
    (wanted,) = torch.autograd.grad(expected, whole, weights.double())

    own = shard(x, cuts).clone().requires_grad_()
    value = getattr(ff.distributed, name)(
        own, mask=mask if mask is None else shard(mask, cuts), **options
    )
    (found,) = torch.autograd.grad(value, own, weights)
    torch.testing.assert_close(value, expected.float(), atol=1e-6, rtol=0, equal_nan=True)
    bound = tolerance * wanted.abs().max().item()
    averaged = found.double() / dist.get_world_size()
    torch.testing.assert_close(averaged, shard(wanted, cuts), atol=bound, rtol=0)


def check_values_and_gradients():
    for label in ("reference", "cpu"):
        with backends.running_on(label) as backend:
            for name in ("pmean", "pmean_error"):
                for p in (1, 2, 2.5, 1000, -3, 0.01, math.inf):
                    x, mask = torch.rand(100, 5), torch.rand(100, 5) > 0.4
                    mask[:, 0], mask[:7, 1] = False, False
                    tolerance = 2e-4 if p == 1000 else 1e-5
                    compare(name, x, p=p, tolerance=tolerance)
                    compare(name, x, mask=mask, p=p, dim=0, keepdim=p == 2, tolerance=tolerance)
        assert label == "reference" or backend.calls["gradient"]


def check_empty_and_saturated_shards():
    for p in (1, 3, -2, math.inf):
        compare("pmean_error", torch.rand(50, 2), cuts=(0, 50), p=p, dim=0)
    for p in (1, 3):
        compare("pmean_error", torch.cat([torch.ones(7), torch.rand(50)]), p=p, stable=False)
    compare("pmean_error", torch.ones(50), p=12)
    compare("pmean", torch.full((50,), 0.5), p=math.inf)
    assert ff.distributed.pmean(torch.empty(0)).isnan()


def check_a_rank_without_history_joins_backward():
    x = torch.rand(10, requires_grad=True) if dist.get_rank() else torch.empty(0)
    ff.distributed.pmean(x).backward()
    assert x.grad is None or x.grad.gt(0).all()


def check_ddp_matches_one_process():
    class Model(torch.nn.Linear):
        def __init__(self):
            super().__init__(4, 2, dtype=torch.float64)
            self.p = torch.nn.Parameter(torch.tensor(3.0, dtype=torch.float64))

        def forward(self, data, library):
            a, b = super().forward(data).sigmoid().unbind(1)
            # Each rank uses this global value in its own way, so their gradients of it differ.
            some_b = library.pmean(b, self.p)
            return library.pmean_error(ff.implies_reichenbach(a, some_b), 4)

    alone, data = Model(), torch.randn(100, 4, dtype=torch.float64)
    wrapped = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(alone))
    alone(data, ff).backward()
    wrapped(shard(data), ff.distributed).backward()
    for ours, expected in zip(wrapped.parameters(), alone.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, expected.grad, rtol=1e-10, atol=0)


def check_a_theory_under_ddp():
    class Model(torch.nn.Linear):
        def __init__(self, library):
            super().__init__(4, 3, dtype=torch.float64)
            rules = ["forall x, a, b where is_a(a, b): Has(x, a) -> Has(x, b)", "Prior(top)"]
            symbols = {"is_a": ff.relation(torch.tensor([[1, 2], [0, 0]]), "a b", 3)}
            symbols |= {"Prior": torch.nn.Parameter(torch.rand(3).double()), "top": torch.tensor(0)}
            weights = torch.nn.Parameter(torch.rand(2).double())
            self.theory = ff.Theory(
                rules, weights, symbols=symbols, forall=library.AggregPMeanError()
            )

        def forward(self, data):
            return self.theory(Has=super().forward(data).sigmoid()).loss

    data = torch.randn(100, 4, dtype=torch.float64)
    for library, own in ((ff.fuzzy_ops, data), (ff.distributed, shard(data))):
        alone, model = Model(ff.fuzzy_ops), Model(library)
        model.load_state_dict(alone.state_dict())
        wrapped = torch.nn.parallel.DistributedDataParallel(model)
        for _ in range(2):
            alone(data).backward()
            wrapped(own).backward()
        for ours, expected in zip(wrapped.parameters(), alone.parameters(), strict=True):
            torch.testing.assert_close(ours.grad, expected.grad, rtol=1e-9, atol=0)


def check_double_backward():
    x, direction = torch.rand(2, 100, dtype=torch.float64)
    expected = torch.autograd.functional.vhp(ff.pmean_error, x, direction)[1]
    found = torch.autograd.functional.vhp(ff.distributed.pmean_error, shard(x), shard(direction))[1]
    torch.testing.assert_close(found / dist.get_world_size(), shard(expected))


def check_the_gradient_is_the_same_with_a_graph():
    x = torch.tensor([0.99, 0.995])
    for label in ("reference", "cpu"):
        for p in (1, 2, 0.5, -1):
            with backends.running_on(label):
                own = shard(x, (1, 2)).clone().requires_grad_()
                value = ff.distributed.pmean_error(own, p=p)
                kept, plain = (
                    torch.autograd.grad(value, own, create_graph=keep, retain_graph=True)[0]
                    for keep in (True, False)
                )
            torch.testing.assert_close(kept, plain)
            if p == 1:
                torch.testing.assert_close(kept / dist.get_world_size(), own * 0 + 0.49995)


def check_hooks_that_keep_activations_in_float16():
    x = torch.rand(140_000).half().float()
    halving = (lambda t: (t.dtype, t.detach().half()), lambda packed: packed[1].to(packed[0]))
    own = shard(x).clone().requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(*halving):
        hooked = ff.distributed.pmean_error(own)
    gradients = [torch.autograd.grad(v, own)[0] for v in (hooked, ff.distributed.pmean_error(own))]
    torch.testing.assert_close(*gradients, rtol=1e-5, atol=0)


def check_a_vanishing_p_gives_the_geometric_mean():
    x = torch.rand(50, dtype=torch.float64)
    own = shard(x).clone().requires_grad_()
    value, expected = ff.distributed.pmean(own, 1e-17, stable=False), x.log().mean().exp()
    torch.testing.assert_close(value, expected, rtol=1e-12, atol=0)
    (found,) = torch.autograd.grad(value / dist.get_world_size(), own)
    torch.testing.assert_close(found, shard(expected / 50 / x), rtol=1e-10, atol=0)


def check_dtensors():
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    x, mask = torch.rand(6, 12, requires_grad=True), torch.rand(6, 12) > 0.3

    def rule(x, mask):
        body = ff.atom(x, "x y").implies(ff.atom(x[0], "y"))
        return ff.forall("y", body, 3, where=ff.atom(mask, "x y")).value

    calls = [
        lambda x, mask: ff.pmean(x, dim=1),
        lambda x, mask: ff.pmean_error(x, 0.05),
        lambda x, mask: ff.pmean_error(x, 2.5, 0, keepdim=True, mask=mask),
        lambda x, mask: ff.pmean(x, math.inf, 1),
        lambda x, mask: ff.pmean(x, torch.tensor(3.0), 1),
        lambda x, mask: ff.fuzzy_ops.AggregMean()(ff.implies_goguen(x, 0.5), 1),
        rule,
    ]
    for call in calls:
        spread = [distribute_tensor(t.detach(), mesh, [Shard(0)]) for t in (x, mask)]
        found, expected = call(spread[0].requires_grad_(), spread[1]), call(x, mask)
        torch.testing.assert_close(found.full_tensor(), expected)
        (gradient,) = torch.autograd.grad(found.full_tensor().sum(), spread[0])
        torch.testing.assert_close(gradient.full_tensor(), *torch.autograd.grad(expected.sum(), x))


def check_dtensors_under_the_patch():
    ltn = find_ltn()
    if ltn is None:
        return "LTNtorch is not installed"
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    x = distribute_tensor(torch.rand(6, 12), mesh, [Shard(0)]).requires_grad_()

    def program():
        ops, found = ltn.fuzzy_ops, []
        for aggregator in (ops.AggregPMean(3), ops.AggregPMeanError(), ops.AggregMean()):
            for dim in (0, 1):
                value = aggregator(ops.AndProd()(x, x), dim=dim).full_tensor()
                found += [value, torch.autograd.grad(value.sum(), x)[0].full_tensor()]
        return found

    assert_same(program)


def check_inside_a_quantifier():
    ltn = find_ltn()
    if ltn is None:
        return "LTNtorch is not installed"
    ltn.device = torch.device("cpu")
    data, predicate = torch.randn(100, 1), ltn.Predicate(func=lambda v: v.sigmoid())

    def forall(library, individuals):
        x, quantifier = (
            ltn.Variable("x", individuals),
            ltn.Quantifier(library.AggregPMeanError(), "f"),
        )
        body = ltn.Connective(ltn.fuzzy_ops.NotStandard())(predicate(x))
        return quantifier(x, body, p=3).value, quantifier(x, body, x, lambda v: v.value > 0).value

    expected = forall(ltn.fuzzy_ops, data)
    torch.testing.assert_close(forall(ff.distributed, shard(data)), expected)
    with ff.patch_ltn():
        torch.testing.assert_close(forall(ff.distributed, shard(data, (0, 30))), expected)


class Wrapped(ff.distributed.AggregPMeanError):
    def __call__(self, xs, dim, mask=None):
        return super().__call__(xs, dim, mask=mask)


# The quantifier, its sharded aggregator, and the one for the whole batch.
QUANTIFIERS = [
    ("f", ff.distributed.AggregPMeanError(2), ff.fuzzy_ops.AggregPMeanError(2)),
    ("e", ff.distributed.AggregPMean(3), ff.fuzzy_ops.AggregPMean(3)),
    ("f", Wrapped(math.inf), ff.fuzzy_ops.AggregPMeanError(math.inf)),
]


def quantified(kind, aggregator, x, mask, as_guard=lambda mask: ff.atom(mask, "x y")):
    quantifier = ff.forall if kind == "f" else ff.exists
    guard = None if mask is None else as_guard(mask)
    return quantifier("x", ff.atom(x, "x y", check=False), where=guard, aggregator=aggregator).value


def compare_quantifiers(evaluate):
    """The guard's columns are empty on all ranks, on the first, on all others, and on none."""
    x, mask = torch.rand(50, 4), torch.ones(50, 4, dtype=torch.bool)
    mask[:, 0], mask[:7, 1], mask[7:, 2] = False, False, False
    for kind, sharded, local in QUANTIFIERS:
        for size, cuts in ((50, (7, 40)), (50, (0, 40)), (50, (50, 50)), (0, (0, 0))):
            for guard in (mask[:size], None):
                whole, own = (t.clone().requires_grad_() for t in (x[:size], shard(x[:size], cuts)))
                expected = quantified(kind, local, whole, guard)
                value = evaluate(kind, sharded, own, guard if guard is None else shard(guard, cuts))
                torch.testing.assert_close(value.float(), expected)
                if guard is not None or not size:
                    assert value[0] == (kind == "f")
                (found,) = torch.autograd.grad(value.sum() / dist.get_world_size(), own)
                (wanted,) = torch.autograd.grad(expected.sum(), whole)
                torch.testing.assert_close(found, shard(wanted, cuts))


def check_a_guard_that_is_empty_on_one_rank():
    x, passes = torch.full((4,), 0.2, requires_grad=True), dist.get_rank() == 1
    guard, mean = ff.atom(torch.full((4,), passes), "x"), ff.distributed.AggregPMeanError(2, False)
    value = ff.forall("x", ff.atom(x, "x"), where=guard, aggregator=mean).value
    value.backward()
    torch.testing.assert_close(value, torch.tensor(0.2))
    torch.testing.assert_close(x.grad, torch.full((4,), passes * dist.get_world_size() / 4))


def check_formulas_with_empty_guards_and_shards():
    def as_relation(mask):
        return ff.relation(mask.nonzero().T, "x y", mask.shape)

    compare_quantifiers(quantified)
    compare_quantifiers(lambda *arguments: quantified(*arguments, as_relation))


def check_a_sharded_quantifier_is_fused():
    """The ranks' shards are so unequal that some stream and others contract."""
    x, b = torch.rand(3000, dtype=torch.float64), torch.rand(3000, dtype=torch.float64)
    x[:7] = 0  # the first rank's errors, which alone would have no gradient

    def rule(library, a, p):
        body = ff.atom(a, "x").implies(ff.atom(b, "y"))
        unshifted = ff.Logic(implies_op=ff.fuzzy_ops.ImpliesReichenbach(stable=False))
        aggregator = library.AggregPMeanError(p, stable=False)
        return ff.forall("x y", body, aggregator=aggregator).under(unshifted)

    for p in (2, 2.5):
        whole, own = x.clone().requires_grad_(), shard(x).clone().requires_grad_()
        expected, found = rule(ff.fuzzy_ops, whole, p), rule(ff.distributed, own, p)
        assert "not fused" not in ff.explain(found)
        assert ("contraction, about" in ff.explain(found)) == (p == 2 and len(own) > 100)
        torch.testing.assert_close(found.loss, expected.loss)
        (gradient,) = torch.autograd.grad(found.loss / dist.get_world_size(), own)
        torch.testing.assert_close(gradient, shard(torch.autograd.grad(expected.loss, whole)[0]))


def check_a_theory_whose_rules_would_stack_on_some_ranks_only():
    table = torch.rand(40_000, 3)
    rules = [f"forall x: A(x, {n})" for n in range(3)]
    theory = ff.Theory(rules, forall=ff.distributed.AggregPMeanError())
    result = theory(A=shard(table))
    assert "not fused" not in ff.explain(result.rules[0])
    torch.testing.assert_close(result.truths, ff.Theory(rules)(A=table).truths)


def check_a_subclass_with_its_own_call_is_not_fused():
    class Halved(ff.distributed.AggregPMean):
        def __call__(self, xs, *arguments, **options):
            return super().__call__(xs / 2, *arguments, **options)

    x = torch.rand(50)
    rule = ff.exists("x", ff.atom(shard(x), "x"), aggregator=Halved())
    torch.testing.assert_close(rule.value, ff.pmean(x / 2))


def check_a_real_nan_reaches_ranks_that_have_no_grounding():
    for size in (0, 3):
        x = torch.full((3 if dist.get_rank() else size, 1), math.nan if dist.get_rank() else 0.5)
        for kind, sharded, _ in QUANTIFIERS:
            assert quantified(kind, sharded, x, x.isnan()).isnan()


def check_patched_quantifiers_with_empty_guards_and_shards():
    ltn = find_ltn()
    if ltn is None:
        return "LTNtorch is not installed"
    ltn.device = torch.device("cpu")

    def evaluate(kind, aggregator, truths, mask):
        x, y = map(ltn.Variable, "xy", map(torch.zeros, truths.shape))
        guard = () if mask is None else ([x, y], lambda *_: mask.flatten())
        return ltn.Quantifier(aggregator, kind)(x, ltn.LTNObject(truths, ["x", "y"]), *guard).value

    class Failing(ff.distributed.AggregPMean):
        def __call__(self, *arguments, **options):
            return super().__call__(*arguments, **options) * math.nan

    with ff.patch_ltn():
        compare_quantifiers(evaluate)
        truths = torch.rand(3 * dist.get_rank(), 1)
        for mask in (None, truths >= 0):
            assert evaluate("e", Failing(), truths, mask).isnan()


def check_subgroups():
    group, x = dist.new_group([1]), torch.rand(9)
    if dist.get_rank() == 1:
        torch.testing.assert_close(ff.distributed.AggregPMean(3, group=group)(x), ff.pmean(x, 3))
        nothing = torch.zeros(9, 1, dtype=torch.bool)
        assert quantified("f", Wrapped(group=group), x[:, None], nothing) == 1
    else:
        with pytest.raises(ValueError, match="not a member"):
            ff.distributed.pmean(x, group=group)


def check_disagreement_raises_everywhere():
    with pytest.raises(ValueError, match="disagree on p"):
        ff.distributed.pmean(torch.rand(3), p=2 + dist.get_rank())
    with pytest.raises(ValueError, match="disagree on the shape"):
        ff.distributed.pmean(torch.rand(3 + dist.get_rank(), 2), dim=1)


def check_a_warm_call_on_a_gpu_reads_nothing():
    x = torch.rand(9, requires_grad=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ff.distributed, "_is_free_to_read", lambda _: False)
        expected = {p: ff.distributed.pmean(x, p) for p in (4.5, 5.5)}
        with pytest.raises(ValueError, match="disagree on p"):
            ff.distributed.pmean(x, 6.5 + dist.get_rank())
        if dist.get_rank():
            assert ff.distributed.pmean(x, 4.5).isnan()
        else:  # it alone makes a new call
            with pytest.raises(ValueError, match="disagree on p"):
                ff.distributed.pmean(x, 9.5)
        with pytest.MonkeyPatch.context() as reads:
            for name in ("item", "tolist", "__bool__", "__float__", "new_tensor"):
                reads.setattr(torch.Tensor, name, lambda *_: pytest.fail("it waited"))
            warm = ff.distributed.pmean(x, 4.5)
            warm.backward()
            mismatched = ff.distributed.pmean(x, 5.5 if dist.get_rank() else 4.5)
    assert torch.equal(warm, expected[4.5])
    assert mismatched.isnan()


def check_a_dead_rank_gives_an_error():
    """Must come last. The test's own time limit catches a hang."""
    dist.barrier()
    if dist.get_rank() == dist.get_world_size() - 1:
        os._exit(0)
    with pytest.raises(RuntimeError):
        ff.distributed.pmean(torch.rand(3))


CHECKS = {name: check for name, check in globals().items() if name.startswith("check_")}

if __name__ == "__main__":
    rank, ranks, folder = int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3])
    dist.init_process_group("gloo", f"file://{folder}/store", TIMEOUT, ranks, rank)
    outcomes = {}
    for name, check in CHECKS.items():
        torch.manual_seed(0)
        try:
            outcomes[name] = {"skipped": check()}
        except BaseException:
            outcomes[name] = {"failed": traceback.format_exc()}
        (folder / f"{rank}.json").write_text(json.dumps(outcomes))
    os._exit(0)  # the group cannot be shut down in order with a rank missing
