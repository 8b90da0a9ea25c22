"""Where there is no GPU, this folder's other tests run on the pretend one."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="they run by themselves")


@pytest.mark.slow
def test_the_gpus_tests_pass():
    command = [sys.executable, "-m", "pytest", "-q", "-ptests.support.pretend_gpu.plugin"]
    command += ["-pno:cacheprovider", "tests/gpu", "tests/support/pretend_gpu/own_checks.py"]
    command += ["tests/tools/test_example_devices.py", "--backends=triton,cuda"]
    command += ["-k", "not second_gpu and not the_gpus_tests"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"compile [1-9]\d+ Triton kernels", done.stdout)
    assert "needs a GPU" not in done.stdout
