"""Every example computes on the device that it is given."""

import importlib.util
import runpy
import sys
from pathlib import Path

import pytest
import torch

import fastfuzzy as ff
from tests.support.ontology import write_data

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(autouse=True)
def _examples_can_run(monkeypatch, tmp_path):
    pytest.importorskip("sklearn")
    pytest.importorskip("matplotlib").use("agg")
    pytest.importorskip("ltn")
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.chdir(tmp_path)
    yield
    ff.unpatch_ltn()


class ReachedBackwardError(Exception):
    """Ends an example at its first backward pass, with the device of the loss."""


@pytest.mark.slow
@pytest.mark.parametrize("on_the_cpu", [True, False])
@pytest.mark.parametrize("example", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.stem)
def test_the_first_loss_is_on_the_given_device(monkeypatch, tmp_path, example, on_the_cpu):
    reads_values = example.stem in ("digit_neighbours", "knowledge_graph", "wine_clustering")
    data = [str(write_data(tmp_path))] if example.stem == "gene_ontology" else []
    if example.stem == "knowledge_graph" and not importlib.util.find_spec("pykeen"):
        pytest.skip("needs PyKEEN's triples")
    device = "cpu" if on_the_cpu else "cuda" if torch.cuda.is_available() else "meta"
    if (reads_values or data) and device == "meta":
        pytest.skip("needs a GPU, as the meta device has no values to read")

    def stop(loss):
        raise ReachedBackwardError(loss.device.type)

    monkeypatch.setattr(torch.Tensor, "backward", stop)
    monkeypatch.setattr("ltn.device", torch.device("meta" if on_the_cpu else "cpu"))
    monkeypatch.setattr(sys, "argv", [example.name, *data, f"--device={device}"])
    with pytest.raises(ReachedBackwardError, match=device):
        runpy.run_path(str(example), run_name="__main__")


@pytest.mark.slow
def test_each_rank_of_the_demo_needs_a_gpu_of_its_own(monkeypatch, capsys):
    demo, chosen = runpy.run_path(str(EXAMPLES / "digit_sums.py")), []
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    assert demo["start"](torch.device("cuda"))[0] == chosen[0] == torch.device("cuda", 1)
    for gpus, device, message in ((1, "cuda", "but torch sees 1"), (2, "cuda:0", "cannot share")):
        monkeypatch.setattr(torch.cuda, "device_count", lambda gpus=gpus: gpus)
        with pytest.raises(SystemExit):
            demo["main"]([f"--device={device}"])
        assert message in capsys.readouterr().err
