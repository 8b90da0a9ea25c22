"""What lowering must know of a form's variables: which are free, and which run over tuples.

A quantifier inside a sparse guard runs only on the guard's tuples. Those, cut down to the
quantifier's free variables and numbered, are its *context*, and it has a result for each of them.
"""

from typing import Final, Literal

from fastfuzzy._formula.form import Entry
from fastfuzzy._formula.tree import ATOM, CLAUSES, EXISTS, FORALL, LEAST, OWN, RELATION, SEVERAL
from fastfuzzy._ir import domain
from fastfuzzy._ir.domain import Expression, Names
from fastfuzzy._logic.connectives import CONJUNCTION, CONNECTIVES, DISJUNCTION, NEGATION

Context = Expression | None  # the sources of these expressions are places in the form
BOOLEANS = {NEGATION: domain.NOT, CONJUNCTION: domain.AND, DISJUNCTION: domain.OR}

# Which parts of a guard are listed as tuples. To list by a mask is to read it, and so to wait for a
# GPU. There the kernels gather a mask themselves wherever they can.
Listing = Literal["nothing", "relations", "all"]
NOTHING: Final = "nothing"
RELATIONS: Final = "relations"
ALL: Final = "all"


class Scopes:
    def __init__(self, entries: list[Entry], listing: Listing) -> None:
        self.entries, self._listing = entries, listing
        self._numberings: dict[Expression, Expression] = {}
        self.free: list[Names] = []
        for entry in entries:
            self.free.append(self._free_in(entry))
        # In which contexts each result that is stored is needed.
        self.contexts: list[list[Context]] = [[] for _ in entries]
        self._need(len(entries) - 1, None)
        for place in range(len(entries) - 1, -1, -1):
            for context in self.contexts[place]:
                kind, _, _, children = entries[place]
                tuples, _ = self.guard(place, context)
                for operand in children if kind in (OWN, SEVERAL) else children[:1]:
                    self._need(operand, tuples)

    def variables_of(self, places: list[int]) -> Names:
        return tuple(dict.fromkeys([name for place in places for name in self.free[place]]))

    def _free_in(self, entry: Entry) -> Names:
        kind, details, _, children = entry
        if kind == CLAUSES:
            table, (clause, label, *_) = [self.free[child] for child in children]
            return tuple([clause if name == label else name for name in table])
        names = details[0] if kind == ATOM else self.variables_of(children)
        bound = details[0] if kind in (FORALL, EXISTS) else ()
        return tuple(dict.fromkeys([name for name in names if name not in bound]))

    def is_fused_quantifier(self, place: int) -> bool:
        kind, details, *_ = self.entries[place]
        return kind in (FORALL, EXISTS) and OWN not in details

    def connected_below(self, top: int) -> list[int]:
        """Children first, down to the atoms and the stored results."""
        reached, pending = {top}, [top]
        while pending:
            kind, _, _, children = self.entries[pending.pop()]
            if kind in CONNECTIVES:
                pending += [child for child in children if child not in reached]
                reached.update(children)
        return sorted(reached)

    def _need(self, top: int, tuples: Expression | None) -> None:
        for place in self.connected_below(top):
            if self.entries[place].kind not in (ATOM, RELATION, *CONNECTIVES):
                context = self.context_of(place, tuples)
                if context not in self.contexts[place]:
                    self.contexts[place].append(context)

    def context_of(self, place: int, tuples: Expression | None) -> Context:
        """For a stored result that is read on these tuples."""
        if tuples is None or not self.is_fused_quantifier(place):
            return None
        source = tuples.parts[0] if tuples.kind == domain.NUMBERED else tuples
        shared = tuple([name for name in source.variables if name in self.free[place]])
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

    def guard(self, place: int, context: Context) -> tuple[Expression | None, Expression | None]:
        """The tuples that a stored result runs on, and what is left as a dense mask."""
        kind, _, _, children = self.entries[place]
        if kind not in (FORALL, EXISTS, LEAST) or len(children) == 1:
            return context, None
        whole = self.expression(children[1])
        if self._listing == NOTHING or not (kind == LEAST or self.is_fused_quantifier(place)):
            return None, whole
        if self._listing == RELATIONS and context is None and self._reads_only_atoms(children[0]):
            return domain.split_off_masks(whole) or domain.split(whole)
        return domain.split(whole if context is None else domain.both(context, whole))

    def _reads_only_atoms(self, top: int) -> bool:
        """An inner result would be computed at the tuples that a mask hides, NaN and all."""
        kinds = [self.entries[place].kind for place in self.connected_below(top)]
        return all(kind in (ATOM, RELATION, *CONNECTIVES) for kind in kinds)

    def expression(self, top: int) -> Expression:
        found: dict[int, Expression] = {}
        for place in self.connected_below(top):
            kind, _, _, children = self.entries[place]
            if kind == ATOM:
                found[place] = Expression(domain.MASK, self.free[place], (), place)
            elif kind == RELATION:
                names = tuple([self.free[extent][0] for extent in children])
                found[place] = Expression(domain.RELATION, names, (), place)
            elif (boolean := BOOLEANS[str(CONNECTIVES[kind].role)]) != domain.NOT:
                found[place] = domain.joined(boolean, *[found[child] for child in children])
            elif (operand := found[children[0]]).kind == domain.NOT:
                found[place] = operand.parts[0]
            else:
                found[place] = Expression(domain.NOT, (), (operand,))
        return found[top]
