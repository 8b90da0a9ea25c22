"""`python -m fastfuzzy`: the back ends, which one each device gets, and why any is missing."""

import argparse
import warnings

import torch

from fastfuzzy._backends import selection
from fastfuzzy._version import __version__


def _report(device: torch.device) -> list[str]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the lines below give the same reasons
            verdict = f"uses {selection.resolve(selection.requested(), device).name}"
    except (RuntimeError, ValueError) as error:
        verdict = f"has no back end. {error}"
    model = f" ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else ""
    lines = [f"Device {device}{model} {verdict}", "  reference  ready (plain PyTorch)"]
    for name in selection.NAMES[1:]:
        _, kernels, problem = selection.load(name, device)
        status = f"ready ({kernels.description})" if kernels else f"no: {problem}."
        lines.append(f"  {name:<9}  {status}")
    return lines


if __name__ == "__main__":
    argparse.ArgumentParser(prog="python -m fastfuzzy", description=__doc__).parse_args()
    print(f"fastfuzzy {__version__} on torch {torch.__version__}")
    for device in selection.devices():
        print("", *_report(device), sep="\n")
