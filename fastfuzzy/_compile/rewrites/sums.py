"""A sum of an unshifted product, one small grid at a time, and a product as sums."""

from fastfuzzy._compile.rewrites import ordering, weights
from fastfuzzy._compile.rewrites.writer import UNSHIFTED_AND, Quantifier, Writer
from fastfuzzy._ir.program import MAX_AXES
from fastfuzzy._logic import connectives
from fastfuzzy._logic.aggregators import PRODUCT, SUM_OF_TRUTHS


def with_weights_as_a_factor(writer: Writer, whole: Quantifier) -> int | None:
    if whole.aggregator.reducer != SUM_OF_TRUTHS or whole.weights is None:
        return None
    factors = (
        weights.hidden(writer, whole.body, whole.weights),
        weights.sound(writer, whole.weights),
    )
    return writer.quantified(whole._replace(body=writer.conjunction(factors), weights=None))


def eliminated(writer: Writer, whole: Quantifier) -> int | None:
    """Each variable is summed over just the factors and the guards that have it."""
    if whole.aggregator.reducer != SUM_OF_TRUTHS or len(whole.bound) < 2:
        return None
    is_a_product = writer.form[whole.body].label == UNSHIFTED_AND
    factors = writer.chain(whole.body) if is_a_product else [whole.body]
    conjuncts = pending = writer.conjuncts(whole.guards)
    if not is_a_product:
        _refuse_a_wide_conjunction(writer, whole)
    order = ordering.best(writer, parts := [*factors, *conjuncts], whole.bound)
    if len(order.turns) < 2 or not ordering.is_affordable(writer, order, parts):
        if whole.is_wide:
            raise ordering.refusal(writer, parts, whole.bound)
        return None
    for turn, grid in zip(order.turns, order.grids, strict=True):
        is_last = turn == order.turns[-1]
        involved = [each for each in factors if is_last or writer.has_any(each, turn)]
        guards = [each for each in pending if is_last or writer.has_any(each, turn)]
        factors = [each for each in factors if each not in involved]
        pending = [each for each in pending if each not in guards]
        if any(writer.may_hold_nan(each) for each in involved):
            guards += [each for each in pending if grid.issuperset(writer.form[each].variables)]
        body, guard = writer.conjunction(involved), writer.guard_of(guards)
        factors.append(writer.quantified(whole._replace(bound=turn, body=body, guards=guard)))
    writer.has_eliminated = True
    return writer.in_order(factors[0], whole.free)


def _refuse_a_wide_conjunction(writer: Writer, whole: Quantifier) -> None:
    count = len(writer.form[whole.body].variables)
    if writer.kind(whole.body) == connectives.AND and count > MAX_AXES:
        raise ValueError(
            f"the sum over {ordering.listed(whole.bound)} needs a grid of {count} variables, and "
            f"the limit is {MAX_AXES}. The shift ties all the conjuncts together: in the logic "
            "'probability' they are summed a few at a time"
        )


def of_logarithms(writer: Writer, whole: Quantifier) -> int | None:
    """A product. Its zeros are counted apart, so that a lone one has its gradient."""
    if whole.aggregator.reducer != PRODUCT:
        return None
    is_noisy_or, over = whole.aggregator.of_errors, (whole.bound, whole.guards)
    if whole.weights is None:
        events = writer.negation(whole.body, not is_noisy_or)
        terms = [writer.connected(connectives.NOISY_OR_TERM, [events], n) for n in range(3)]
        any_holds = writer.connected(connectives.NOISY_OR, writer.sums(terms, *over))
        return writer.negation(any_holds, not is_noisy_or)
    op, weight = writer.op, weights.sound(writer, whole.weights)
    factor = writer.negation(weights.hidden(writer, whole.body, whole.weights), is_noisy_or)
    logarithm = op("scale", op("log_of_pair", factor, writer.negation(factor), 0.0), weight)
    total = writer.sum(op("select", weight, logarithm, writer.number(0)), *over)
    return writer.negation(writer.in_order(op("exp", total), whole.free), is_noisy_or)
