"""Notes the atoms of predicates, with their guards, in the form that `_ground` plans from."""

from collections.abc import Collection, Mapping, Sequence

from fastfuzzy._formula import bound
from fastfuzzy._formula.bound import Binding, Bound
from fastfuzzy._ground.plans import Demand, Guarded
from fastfuzzy._logic.form import Form, flatten

Guards = tuple[Bound, ...]  # of the quantifiers around an atom


def under(guards: Guards, bound_anew: Collection[str]) -> Guards:
    """Inside a quantifier, where the names of its variables no longer mean the outer ones."""
    taken = {name for guard in guards for name in guard.sizes}
    if taken.isdisjoint(bound_anew):
        return guards
    fresh = {name: name for name in taken}
    for name in sorted(taken.intersection(bound_anew)):
        while fresh[name] in taken or fresh[name] in bound_anew:
            fresh[name] += "'"
        taken.add(fresh[name])
    return tuple([bound.renamed(each, tuple([fresh[n] for n in each.sizes])) for each in guards])


class DemandWriter:
    def __init__(self, first: Sequence[Binding] = ()) -> None:
        """The tensors are numbered from these, and then as they come."""
        self.numbers = {binding: number for number, binding in enumerate(first)}

    def demand(self, terms: Sequence[Bound], ways: Sequence[Guards]) -> Demand:
        sizes = {name: size for term in terms for name, size in term.sizes.items()}
        guarded = [self._guarded(guards, sizes) for guards in ways]
        return Demand(tuple(map(self._form, terms)), tuple(guarded))

    def _guarded(self, guards: Guards, own_sizes: Mapping[str, int]) -> Guarded:
        sizes = {name: size for guard in guards for name, size in guard.sizes.items()}
        return Guarded(tuple(map(self._form, guards)), tuple({**sizes, **own_sizes}.items()))

    def _form(self, formula: Bound) -> Form:
        numbers = [self.numbers.setdefault(each, len(self.numbers)) for each in formula.bindings]
        return tuple(flatten(formula.node, numbers))
