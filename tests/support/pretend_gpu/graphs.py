"""CUDA graphs. A capture changes nothing, and a replay repeats its launches on the same memory."""

import contextlib

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from tests.support.pretend_gpu import card
from tests.support.pretend_gpu.operations import tensors_in


def _as_launched(tensor):
    """A scalar of the host's goes by value, and all else by address."""
    return tensor.detach().clone() if card.place_of(tensor) == card.HOST else tensor.detach()


class Graph:
    def __init__(self):
        self._launches = []
        self._earlier_contents = {}  # of each storage that a launch reads or writes

    def _remember(self, tensors):
        for storage in map(card.storage_of, tensors):
            if storage not in self._earlier_contents:
                self._earlier_contents[storage] = storage.clone()

    def add_kernel(self, compute, tensors, p):
        tensors, p = tree_map_only(Tensor, _as_launched, (tensors, p))
        self._remember(tensors_in(tensors))
        self._launches.append(lambda: compute(tensors, p))

    def add_operation(self, operation, arguments, options):
        given, named = tree_map_only(Tensor, _as_launched, (arguments, options))
        self._remember(tensors_in(given, named))
        results = operation(*arguments, **options)
        targets = [result.detach() for result in tensors_in(results)]
        for storage in map(card.storage_of, targets):
            if storage not in self._earlier_contents:  # no launch has filled it yet
                self._earlier_contents[storage] = storage.clone().fill_(0xFF)

        def launch():
            for target, found in zip(targets, tensors_in(operation(*given, **named)), strict=True):
                target.copy_(found)

        if torch.Tag.inplace_view not in operation.tags:
            self._launches.append(launch)
        return results

    def undo(self):
        with card.hidden():
            for storage, contents in self._earlier_contents.items():
                storage.copy_(contents)

    def replay(self):
        card.launches["graph"] += 1
        with card.hidden(), torch.no_grad():
            for launch in self._launches:
                launch()


@contextlib.contextmanager
def capturing(graph, stream=None):
    card.graph = graph
    try:
        yield
    finally:
        card.graph = None
        graph.undo()
