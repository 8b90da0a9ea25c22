"""The pretend GPU must notice what a real one would, or the tests on it would prove nothing."""

import pytest
import torch

from tests.support.gpu import captured, waits_of

WAITING = {
    "item": lambda x: x.sum().item(),
    "a branch": lambda x: bool(x[0] > 0),
    "tolist": lambda x: x.tolist(),
    "to the host": lambda x: x.cpu(),
    "from the host": lambda x: torch.tensor([1.0], device=x.device),
    "a mask as an index": lambda x: x[x > 0],
    "equal": lambda x: torch.equal(x, x),
}


@pytest.mark.parametrize("wait", WAITING.values(), ids=WAITING)
def test_a_wait_is_counted_and_ends_a_capture(wait):
    x = torch.rand(3, device="cuda")
    assert len(waits_of(lambda: wait(x))) == 1
    with pytest.raises(RuntimeError, match="stream is capturing"):
        captured(lambda: wait(x))


def test_devices_do_not_mix():
    assert (torch.ones(3, device="cuda") * torch.tensor(2.0)).is_cuda
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(3, device="cuda") * torch.ones(3)


def test_a_capture_does_no_work_and_a_replay_does():
    x = torch.zeros(2, device="cuda")
    graph, doubled = captured(lambda: x.add_(1) * 2)
    assert x.tolist() == [1, 1]  # from the warm-up
    assert doubled.isnan().all()
    graph.replay()
    assert (x.tolist(), doubled.tolist()) == ([2, 2], [4, 4])
