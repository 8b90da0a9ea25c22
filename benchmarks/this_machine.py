"""Runs a build command with the settings that compile only what this machine can run."""

import os
import subprocess
import sys

import torch


def build_settings() -> dict[str, str]:
    settings = {"FASTFUZZY_CPU_CAPABILITY": torch.backends.cpu.get_cpu_capability()}
    if not torch.cuda.is_available() or torch.version.hip:
        return {**settings, "FASTFUZZY_BUILD_CUDA": "0"}
    cards = {torch.cuda.get_device_capability(each) for each in range(torch.cuda.device_count())}
    architectures = [f"{major}.{minor}" for major, minor in sorted(cards)]
    return {**settings, "TORCH_CUDA_ARCH_LIST": " ".join(architectures)}


if __name__ == "__main__":
    sys.exit(subprocess.call(sys.argv[1:], env={**os.environ, **build_settings()}))
