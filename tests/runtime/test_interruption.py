"""Ctrl-C reaches a kernel that would run for minutes."""

import contextlib
import signal
import threading
import time

import pytest
import torch

import fastfuzzy as ff
from fastfuzzy import _functional
from fastfuzzy._ir.gradient import gradient
from fastfuzzy._ir.program import Derivation
from fastfuzzy._runtime import executor

pytestmark = pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs POSIX signals")


@contextlib.contextmanager
def signalled(handler):
    """Once, a fifth of a second into the block."""
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("only the main thread gets signals")
    before = signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, 0.2)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def pairs(size):
    a = torch.full((size,), 0.5)
    return ff.forall("x y", ff.atom(a, "x").implies(ff.atom(a, "y")), 2.5).value


def endless_backward():
    x = torch.full((1, 1), 0.5).expand(2**22, 2**22)
    program = _functional._connective_program("and", (0.0,), x.dtype, (2, 0))
    derived = gradient(Derivation(program, (False, True), False, (True,)))
    executor.apply(derived, [x, x[0, 0], x])


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("work", [lambda: pairs(2**22), endless_backward], ids=["mean", "sums"])
def test_ctrl_c_stops_hours_of_work(work, threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with signalled(signal.default_int_handler), pytest.raises(KeyboardInterrupt):
            work()
        assert pairs(1000).item() == pytest.approx(0.75, abs=1e-3)
    finally:
        torch.set_num_threads(before)


def test_signals_are_looked_for_many_times_a_second():
    """Counted in processor time, which a busy machine does not stretch."""
    looks = []

    def note(*_):
        looks.append(time.thread_time())
        if len(looks) == 3:
            raise KeyboardInterrupt
        signal.setitimer(signal.ITIMER_REAL, 0.001)

    with signalled(note), pytest.raises(KeyboardInterrupt):
        pairs(2**22)
    assert looks[-1] - looks[0] < 1


def test_a_handler_that_returns_lets_the_kernel_go_on():
    handled = []
    with signalled(lambda *_: handled.append(True)):
        while not handled:
            assert torch.equal(pairs(20_000), pairs(20_000))
