"""Goes through a form from its atoms up, and finds both logarithms of each subformula."""

from fastfuzzy._base.graphs import post_order
from fastfuzzy._compile.rewrites import weights
from fastfuzzy._compile.rewrites.logarithms import of_connectives, terms
from fastfuzzy._compile.rewrites.logarithms.of_quantifiers import Aggregation
from fastfuzzy._compile.rewrites.logarithms.terms import Sides
from fastfuzzy._compile.rewrites.writer import Quantifier, Writer
from fastfuzzy._logic import connectives, labels
from fastfuzzy._logic.aggregators import PRODUCT, Aggregator

# Beside those with a role, the kinds whose results are truths. Other ops may be anything.
_OF_TRUTHS = (
    *(connectives.SIGMOID, connectives.EXP, connectives.UNLESS, connectives.IN_ORDER),
    *(connectives.of_op("select"), connectives.of_op("constant")),
)


class Logarithms:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._found: dict[int, Sides] = {}

    def of(self, top: int) -> Sides:
        for place in post_order(top, self._operands):
            self._found[place] = self._sides(place)
        return self._found[top]

    def _is_a_connective(self, place: int) -> bool:
        label, kind = self._writer.form[place].label, self._writer.kind(place)
        return kind is not None and (labels.role_of(label) is not None or kind in _OF_TRUTHS)

    def _operands(self, place: int) -> tuple[int, ...]:
        label, children, _, _ = self._writer.form[place]
        if self._is_a_connective(place) or isinstance(label, labels.Several):
            return children
        if (whole := self._quantifier(place)) is not None:
            return (whole.body,)
        is_indexed = isinstance(label, (labels.Sliced, labels.Lookup))
        return children[:1] if is_indexed and not self._is_a_table(place) else ()

    def _is_a_table(self, place: int) -> bool:
        form = self._writer.form
        while isinstance(form[place].label, (labels.Sliced, labels.Lookup)):
            place = form[place].children[0]
        return isinstance(form[place].label, (labels.Atom, labels.Picked, *labels.RELATIONS))

    def _quantifier(self, place: int) -> Quantifier | None:
        """None for one that is computed in plain arithmetic."""
        writer = self._writer
        if isinstance(writer.form[place].label, labels.Clausal):
            return self._clauses(place)
        whole = writer.quantifier_at(place)
        if whole is None or (whole.counting and whole.counting.conjunction != connectives.AND):
            return None
        if whole.weights is None:
            return whole
        return whole._replace(body=weights.hidden(writer, whole.body, whole.weights))

    def _clauses(self, place: int) -> Quantifier | None:
        """The product logic's are a noisy-or of their shifted literals."""
        writer = self._writer
        label, (table, literals), _, free = writer.form[place]
        assert isinstance(label, labels.Clausal)
        if (label.disjunction.kind, label.negation.kind) != (connectives.OR, connectives.NOT):
            return None
        _, _, is_negated, _ = writer.form[literals].children
        literal = writer.op("select", is_negated, writer.negation(table), table)
        noisy_or = Aggregator(PRODUCT, True, *label.disjunction.parameters)
        bound = writer.form[literals].variables[1:]
        return Quantifier(False, bound, noisy_or, literal, None, (literals,), (), free)

    def _sides(self, place: int) -> Sides:
        writer, operands = self._writer, [self._found[each] for each in self._operands(place)]
        label, children, _, _ = writer.form[place]
        if writer.kind(place) == connectives.NOT:
            return operands[0].swapped()
        if writer.kind(place) == connectives.SOFTMAX:
            own, leads, others = children
            return Sides((own,), (writer.op("select", leads, others, writer.op("log_not", own)),))
        if self._is_a_connective(place):
            return of_connectives.of(writer, place, operands)
        if (whole := self._quantifier(place)) is not None:
            return Aggregation(writer, place, whole, operands[0]).sides()
        if isinstance(label, labels.Several):
            truths, falsities = [[writer.total(rule[n]) for rule in operands] for n in (0, 1)]
            return Sides((writer.add(label, truths),), (writer.add(label, falsities),))
        if operands:
            truth, falsity = [self._indexed(place, writer.total(each)) for each in operands[0]]
            return Sides((truth,), (falsity,))
        if isinstance(label, (labels.Quantified, labels.Clausal)):  # its falsity may know more
            return terms.both_of_plain(writer, place)
        return Sides(
            (writer.op("log", place, 0.0),), terms.of_plain(writer, writer.negation(place))
        )

    def _indexed(self, place: int, logarithms: int) -> int:
        """The same window or look-up, on a table of logarithms."""
        writer = self._writer
        label, (table, *others), _, _ = writer.form[place]
        ordered = writer.in_order(logarithms, writer.form[table].variables)
        if writer.kind(ordered):
            ordered = writer.stored(ordered)
        return writer.add(label, [ordered, *others])
