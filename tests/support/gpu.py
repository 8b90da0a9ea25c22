"""Counts a step's waits and captures it, in ways that a real GPU and the pretend one both have."""

import warnings

import pytest
import torch

needs_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def waits_of(step):
    """What torch says at each."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    messages = [f"{each.message} ({each.filename}:{each.lineno})" for each in caught]
    return [message for message in messages if "called a synchronizing" in message]


def captured(step):
    """The graph, and the step's results, which each replay fills."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step()
    stream.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        results = step()
    return graph, results
