"""Reads compiled GPU code with cuobjdump, which Triton ships."""

import os
import re
import subprocess
import tempfile
from pathlib import Path

import triton


def cuobjdump(*arguments):
    tool = Path(triton.knobs.nvidia.cuobjdump.path)
    # It runs the nvdisasm that lies beside it.
    environment = {**os.environ, "NVDISASM_PATH": str(tool.parent)}
    command = [tool, *arguments]
    return subprocess.run(
        command, stdout=subprocess.PIPE, text=True, check=True, env=environment
    ).stdout


def kernels_in(path, *options):
    """What each kernel in a cubin or a shared library does with memory."""
    usage = cuobjdump("-res-usage", *options, path)
    registers = dict(re.findall(r"Function (\S+):\s+REG:(\d+)", usage))
    stacks = dict(re.findall(r"Function (\S+):\s+REG:\d+ STACK:(\d+)", usage))
    _, *parts = re.split(r"Function : (\S+)", cuobjdump("-sass", *options, path))
    return [
        {
            "name": name,
            "wide_loads": len(re.findall(r"\bLDG\.E\S*\.128", code)),
            "half_wide_loads": len(re.findall(r"\bLDG\.E\S*\.64", code)),
            "wide_stores": len(re.findall(r"\bSTG\.E\S*\.128", code)),
            "atomics": len(re.findall(r"\b(ATOM[GS]?|REDG?)\.", code)),
            "registers": int(registers[name]),
            "stack": int(stacks[name]),
        }
        for name, code in zip(parts[::2], parts[1::2], strict=True)
    ]


def of_cubin(cubin):
    """The same for one kernel's bytes."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        (facts,) = kernels_in(file.name)
    return facts
