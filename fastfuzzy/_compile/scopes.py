"""What lowering must know of a form: which results are stored, and which run over tuples.

A quantifier inside a sparse guard runs only on the guard's tuples. Those, cut down to the
quantifier's free variables and numbered, are its *context*, and it has a result for each of them.
"""

from collections import Counter
from collections.abc import Sequence

from fastfuzzy._compile.guards import NOTHING, RELATIONS, Guard, Guards, Listing
from fastfuzzy._ir import domain
from fastfuzzy._ir.domain import Expression, Names
from fastfuzzy._logic import connectives as kinds
from fastfuzzy._logic import labels
from fastfuzzy._logic.aggregators import COUNTING
from fastfuzzy._logic.form import Form

Context = Expression | None  # the sources of these expressions are places in the form

# A shared subformula of more connectives than this is stored, or each reader would repeat them.
_MOST_REPEATED = 8
# A context that is built on this many others forgets them, and so covers more tuples than it must.
_DEEPEST_CONTEXT = 8
_COMPUTED = (labels.Quantified, labels.OwnConnected, labels.Clausal, labels.Least, labels.Several)
_P = labels.Connected(kinds.of_op("p"))


class Scopes:
    def __init__(self, form: Form, listing: Listing) -> None:
        self.form, self._listing, self.guards = form, listing, Guards(form, listing)
        self.parents = Counter([child for each in form for child in each.children])
        self._numberings: dict[Expression, Expression] = {}
        self.is_stored = self._stored_ones()
        # In which contexts each result that is stored is needed.
        self.contexts: list[list[Context]] = [[] for _ in form]
        self._need(len(form) - 1, None)
        for place in range(len(form) - 1, -1, -1):
            if None in self.contexts[place]:  # that result serves every reader
                self.contexts[place] = [None]
            for context in self.contexts[place]:
                label, children, _, _ = form[place]
                has_one_operand = isinstance(
                    label, (labels.Quantified, labels.Clausal, labels.Least)
                )
                for operand in children[:1] if has_one_operand else children:
                    self._need(operand, self.guard(place, context).tuples)

    def _stored_ones(self) -> list[bool]:
        is_sparse = any(isinstance(each.label, labels.RELATIONS) for each in self.form)
        is_stored, connectives, is_factor, is_quantified = [], [], [], []  # type: ignore[var-annotated]
        reads_p: list[bool] = []  # which only a quantifier's own stage has
        for place, (label, children, _, variables) in enumerate(self.form):
            is_connective = isinstance(label, labels.Connected)
            below = children if is_connective else ()
            connectives.append(is_connective + sum([connectives[child] for child in below]))
            is_quantified.append(
                isinstance(label, labels.Quantified) or any(is_quantified[c] for c in below)
            )
            widest = [c for c in below if len(self.form[c].variables) == len(variables)]
            is_factor.append(not is_connective or any(is_factor[child] for child in widest))
            is_small = len(variables) <= 1 or (is_factor[place] and not is_sparse)
            is_repeated = self.parents[place] > 1 and connectives[place] > _MOST_REPEATED
            reads_p.append(label == _P or any(reads_p[child] for child in below))
            repays_storing = (
                is_repeated and is_quantified[place] and is_small and not reads_p[place]
            ) and not _is_a_step(label)
            is_stored.append(isinstance(label, _COMPUTED) or repays_storing)
            if repays_storing:
                connectives[place] = 0
        return is_stored

    def variables_of(self, places: Sequence[int]) -> Names:
        return tuple(
            dict.fromkeys([name for place in places for name in self.form[place].variables])
        )

    def is_fused_quantifier(self, place: int) -> bool:
        label = self.form[place].label
        aggregator = label.aggregator if isinstance(label, labels.Quantified) else None
        return aggregator is not None and aggregator.reducer != COUNTING

    def is_sharded(self, place: int) -> bool:
        label = self.form[place].label
        return isinstance(label, labels.Quantified) and label.ranks is not None

    def is_inline(self, place: int) -> bool:
        """Whether it is a connective that is computed at each point of its reader's grid."""
        return isinstance(self.form[place].label, labels.Connected) and not self.is_stored[place]

    def inline_below(self, top: int) -> list[int]:
        """Children first, down to the atoms and the stored results."""
        reached, pending = {top}, [top]
        while pending:
            if self.is_inline(place := pending.pop()):
                pending += [child for child in self.form[place].children if child not in reached]
                reached.update(self.form[place].children)
        return sorted(reached)

    def _need(self, top: int, tuples: Expression | None) -> None:
        for place in self.inline_below(top):
            if not self.is_inline(place):
                context = self.context_of(place, tuples)
                if context not in self.contexts[place]:
                    self.contexts[place].append(context)

    def context_of(self, place: int, tuples: Expression | None) -> Context:
        """For a stored result that is read on these tuples."""
        if tuples is None or not self.is_fused_quantifier(place) or None in self.contexts[place]:
            return None
        if self.is_sharded(place):  # each rank has other tuples
            return None
        source = tuples.parts[0] if tuples.kind == domain.NUMBERED else tuples
        if source.depth > _DEEPEST_CONTEXT and source.kind == domain.AND:
            source = _without_its_context(source)
        shared = tuple([name for name in source.variables if name in self.form[place].variables])
        if not shared:
            return None
        is_whole = shared == source.variables
        return self.numbered(
            source if is_whole else Expression(domain.PROJECTED, shared, (source,))
        )

    def numbered(self, tuples: Expression) -> Expression:
        if tuples not in self._numberings:
            # A space keeps it apart from the user's variables.
            name = f"tuple {len(self._numberings) + 1}"
            self._numberings[tuples] = Expression(domain.NUMBERED, (name,), (tuples,))
        return self._numberings[tuples]

    def guard(self, place: int, context: Context) -> Guard:
        """Which groundings of a stored result count."""
        label, children, _, _ = self.form[place]
        if not isinstance(label, (labels.Quantified, labels.Least)) or len(children) == 1:
            return Guard(context)
        listed, computed = self.guards.conjuncts(children[1])
        if listed is None:
            return Guard(context, None, computed)
        is_fused = isinstance(label, labels.Least) or self.is_fused_quantifier(place)
        if self._listing == NOTHING or not is_fused:
            return Guard(None, listed, computed)
        if self._listing == RELATIONS and context is None and self._reads_only_atoms(children[0]):
            return Guard(*(domain.split_off_masks(listed) or domain.split(listed)), computed)
        whole = listed if context is None else domain.both(context, listed)
        return Guard(*domain.split(whole), computed)

    def _reads_only_atoms(self, top: int) -> bool:
        """An inner result would be computed at the tuples that a mask hides, NaN and all."""
        stored = [self.form[place] for place in self.inline_below(top) if self.is_stored[place]]
        return all(labels.is_picking(each.label) for each in stored)


def _is_a_step(label: labels.Label) -> bool:
    """A rewrite stores its own steps itself, since its passes rely on rounding alike."""
    return isinstance(label, labels.Connected) and label.kind.startswith(kinds.of_op(""))


def _without_its_context(tuples: Expression) -> Expression:
    """Tuples that include these: the guard's own if it has any, and else the context's."""
    contexts = [part for part in tuples.parts if part.kind == domain.NUMBERED]
    own = [part for part in tuples.parts if part.kind != domain.NUMBERED]
    listed = domain.split(domain.both(*own))[0] if own else None
    return contexts[0].parts[0] if listed is None else listed
