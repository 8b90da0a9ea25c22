"""A quantifier with weights, as plain sums."""

from fastfuzzy._base.graphs import post_order
from fastfuzzy._compile.rewrites.writer import FAR, Quantifier, Writer
from fastfuzzy._ir.program import EXP_OF_MEAN, MAXIMUM, POWER_MEAN
from fastfuzzy._logic.aggregators import Aggregator


def hidden(writer: Writer, body: int, weights: int) -> int:
    """With harmless atoms where the weight is 0. A NaN there would reach the others' gradients."""
    found: dict[int, int] = {}
    weighted = set(writer.form[weights].variables)
    for place in post_order(body, writer.operands):
        label, children, bindings, variables = writer.form[place]
        if writer.kind(place):
            found[place] = writer.add(label, [found[child] for child in children], bindings)
        elif not weighted.isdisjoint(variables) and writer.may_hold_nan(place):
            found[place] = writer.op("select", weights, place, writer.number(0.5))
        else:
            found[place] = place
    return found[body]


def sound(writer: Writer, weights: int) -> int:
    """A weight of 0 passes no gradient, as a guard would not. A negative one gives NaN."""
    zero = writer.number(0)
    is_sound = writer.is_above(weights, zero, or_equal=True)
    return writer.op("divide", writer.where_above(weights, weights, zero), is_sound)


def as_sums(writer: Writer, whole: Quantifier) -> int | None:
    if whole.weights is None:
        return None
    op, weight = writer.op, sound(writer, whole.weights)
    term = writer.negation(hidden(writer, whole.body, whole.weights), whole.aggregator.of_errors)
    root_of = {POWER_MEAN: _power_mean, EXP_OF_MEAN: _geometric_mean}
    root, total = root_of.get(whole.aggregator.reducer, _extreme)(writer, whole, term, weight)
    root = op("add", root, writer.times(op("detach", total), 0))  # so does a sum that overflows
    return writer.in_place_of(whole, op("select", total, root, writer.number(whole.empty_term)))


def _power_mean(writer: Writer, whole: Quantifier, term: int, weight: int) -> tuple[int, int]:
    """The powers are relative to the largest term, or for a negative p, to the least."""
    op, passing = writer.op, (whole.bound, whole.guards, whole.bindings)
    term, p = op("lo", term, whole.aggregator.eps), op("p")
    sign = op("add", writer.where_above(writer.number(2), p, writer.number(0)), writer.number(-1))
    ranked = op("select", weight, op("multiply", sign, term), writer.number(-2))
    scale = writer.divisor(op("multiply", sign, writer.peak(ranked, *passing)))
    power = writer.scaled_power(weight, op("select", weight, term, scale), scale)
    powers, total = writer.sums((power, weight), *passing)
    mean = op("divide", powers, writer.divisor(total))
    root = op("exp", op("divide", op("log", writer.divisor(mean), 0.0), p))
    return op("select", mean, op("multiply", scale, root), mean), total


def _geometric_mean(writer: Writer, whole: Quantifier, term: int, weight: int) -> tuple[int, int]:
    op, eps = writer.op, whole.aggregator.eps
    term = op("select", weight, term, writer.number(1))
    # With no shift a term may be 0. Its infinite logarithm must meet no gradient.
    is_positive = op("lo", term, eps)
    logarithm = op("select", is_positive, op("log", term, eps), writer.number(-FAR))
    logarithms, total = writer.sums(
        (op("multiply", weight, logarithm), weight), whole.bound, whole.guards
    )
    return op("exp", op("divide", logarithms, writer.divisor(total))), total


def _extreme(writer: Writer, whole: Quantifier, term: int, weight: int) -> tuple[int, int]:
    """Only whether a weight is 0 matters."""
    op, (reducer, _, eps, _) = writer.op, whole.aggregator
    weight = op("detach", weight)
    counted = op("select", weight, term, writer.number(-FAR if reducer == MAXIMUM else FAR))
    plain = Aggregator(reducer, False, eps)
    root = writer.quantified(
        Quantifier(False, whole.bound, plain, counted, None, whole.guards, (), ())
    )
    _, total = writer.sums((op("detach", term), weight), whole.bound, whole.guards)
    return root, total
