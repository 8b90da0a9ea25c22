"""Real processes over gloo on loopback. What each rank checks is in support/ranks.py."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fastfuzzy as ff
from tests.support import ranks

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


@pytest.mark.slow
@pytest.mark.parametrize("count", [2, 3])
def test_ranks(count, tmp_path, subtests):
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", ranks.__name__, str(rank), str(count), str(tmp_path)],
            cwd=Path(__file__).parents[2],
            env={**os.environ, **LOOPBACK, "OMP_NUM_THREADS": "1"},
        )
        for rank in range(count)
    ]
    try:
        assert [process.wait(timeout=150) for process in processes] == [0] * count
    finally:
        for process in processes:
            process.kill()
    reports = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(count)]
    for name in ranks.CHECKS:
        with subtests.test(name):
            for report in reports[:-1] if "dead" in name else reports:
                assert "failed" not in report[name], report[name]["failed"]
                if report[name]["skipped"]:
                    pytest.skip(report[name]["skipped"])


def test_without_a_process_group_it_is_the_local_operator(backend):
    x = backend.tensor(torch.rand(6, 5))
    assert torch.equal(ff.distributed.pmean(x, 3, 0), ff.pmean(x, 3, 0))
    aggregator = pickle.loads(pickle.dumps(ff.distributed.AggregPMeanError(p=4)))
    assert repr(aggregator) == "distributed.AggregPMeanError(p=4, stable=True)"
    assert torch.equal(aggregator(x, mask=x > 0.5), ff.pmean_error(x, 4, mask=x > 0.5))
