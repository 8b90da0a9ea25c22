"""Builds the native modules through CMake and ninja. The package works without any of them."""

import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

ROOT = Path(__file__).parent.resolve()
CPU_MODULES = {"DEFAULT": "cpu", "AVX2": "cpu_avx2", "AVX512": "cpu_avx512"}
NAMED_ARCHITECTURES = {
    "Turing": "7.5+PTX",
    "Ampere": "8.0;8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0;12.0+PTX",
}


def find_nvcc() -> str | None:
    if "CUDACXX" in os.environ:
        return shutil.which(os.environ["CUDACXX"])
    if "CUDA_HOME" in os.environ:
        return shutil.which("nvcc", path=Path(os.environ["CUDA_HOME"], "bin"))
    return shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")


def cuda_architectures(arch_list: str) -> str:
    """Turns a TORCH_CUDA_ARCH_LIST such as "8.0 9.0+PTX" into CMake's "80-real;90"."""
    for name, numbers in NAMED_ARCHITECTURES.items():
        arch_list = arch_list.replace(name, numbers)
    architectures = []
    for entry in re.findall(r"[^\s;,]+", arch_list):
        match = re.fullmatch(r"(\d+)\.(\d[af]?)(\+PTX)*", entry)
        if match is None:
            raise ValueError(f"TORCH_CUDA_ARCH_LIST has {entry!r}; expected the like of 9.0+PTX")
        architectures.append(match[1] + match[2] + ("" if match[3] else "-real"))
    return ";".join(architectures)


class CMakeBuild(build_ext):
    def initialize_options(self) -> None:
        super().initialize_options()
        self.parallel = os.cpu_count()

    def build_extension(self, ext: Extension) -> None:
        module = ext.name.removeprefix("fastfuzzy._")
        target = Path(self.get_ext_fullpath(ext.name)).resolve()
        # The build tools' own folder is not on PATH when their environment is not activated.
        path = os.pathsep.join([os.environ.get("PATH", ""), str(Path(sys.executable).parent)])
        environment = {**os.environ, "PATH": path}
        folder = Path(self.build_temp, module).resolve()
        try:
            for arguments in (self.configuration(module, folder, target), ["--build", str(folder)]):
                subprocess.run(["cmake", *arguments], check=True, env=environment)
        except (OSError, subprocess.CalledProcessError) as error:
            raise CompileError(f"{ext.name} was not built: {error}") from error

    @staticmethod
    def configuration(module: str, folder: Path, target: Path) -> list[str]:
        options = {
            "FASTFUZZY_MODULE": module,
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": target.parent,
            "Python_EXECUTABLE": sys.executable,
        }
        if module == "cuda":
            arch_list = os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip() or "7.5 8.0 9.0+PTX"
            options["CMAKE_CUDA_COMPILER"] = find_nvcc()
            options["CMAKE_CUDA_ARCHITECTURES"] = cuda_architectures(arch_list)
        # --fresh: a cache from an earlier isolated build points at tools that are gone.
        settings = [f"-D{name}={value}" for name, value in options.items()]
        return ["--fresh", "-G", "Ninja", "-S", str(ROOT), "-B", str(folder), *settings]


def cpu_modules() -> list[str]:
    """One for each instruction set, unless FASTFUZZY_CPU_CAPABILITY names one as torch does."""
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    if not is_x86:
        return [CPU_MODULES["DEFAULT"]]
    capability = os.environ.get("FASTFUZZY_CPU_CAPABILITY", "").strip().upper()
    if capability and capability not in CPU_MODULES:
        raise ValueError(f"FASTFUZZY_CPU_CAPABILITY is {capability!r}; it takes {[*CPU_MODULES]}")
    return [CPU_MODULES[capability]] if capability else [*CPU_MODULES.values()]


def extensions() -> list[Extension]:
    with_cuda = os.environ.get("FASTFUZZY_BUILD_CUDA") != "0" and find_nvcc() is not None
    optional = os.environ.get("FASTFUZZY_STRICT_BUILD") != "1"
    modules = [*cpu_modules(), *["cuda"] * with_cuda]
    return [Extension(f"fastfuzzy._{name}", sources=[], optional=optional) for name in modules]


if __name__ == "__main__":
    setup(ext_modules=extensions(), cmdclass={"build_ext": CMakeBuild})
