"""Installs the package as a user would, and runs it away from the checkout."""

import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SETUP = runpy.run_path(str(ROOT / "setup.py"))
USE = """
import torch, warnings, fastfuzzy as ff
warnings.simplefilter("always")
x = torch.tensor([0.25, 0.75])
ff.and_prod(x, x)
print(ff.__file__, ff.backend_for(x), ff.pmean_error(x).item(), sep="\\n")
"""


def python(*arguments, cwd, **settings):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("FASTFUZZY_")}
    environment = {**inherited, "FASTFUZZY_BUILD_CUDA": "0", **settings}
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)


def succeeded(process):
    assert process.returncode == 0, process.stdout + process.stderr
    return process


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    pytest.importorskip("build")
    folder = tmp_path_factory.mktemp("sdist")
    # A copy, so that a file list left by an earlier build cannot make up for the manifest.
    leftovers = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, folder / "source", ignore=leftovers)
    succeeded(python("-m", "build", "--sdist", "--no-isolation", "-o", ".", "source", cwd=folder))
    (archive,) = folder.glob("*.tar.gz")
    return archive


def build_wheel(sdist, folder, **settings):
    options = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]
    return python("-m", "pip", "wheel", *options, sdist, cwd=folder, **settings)


def install_and_use(folder):
    """The back end that served the calls, and the warnings that they gave."""
    (wheel,) = folder.glob("*.whl")
    site = folder / "site"
    succeeded(python("-m", "pip", "install", "--no-deps", "-t", site, wheel, cwd=folder))
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"fastfuzzy"}
    assert (site / "fastfuzzy/py.typed").exists()
    # -S leaves out an editable install's import hook, which would lend the checkout's modules.
    path = os.pathsep.join(
        [str(site), *[entry for entry in sys.path if entry.endswith("packages")]]
    )
    process = succeeded(python("-S", "-c", USE, cwd=folder, PYTHONPATH=path))
    file, backend, value = process.stdout.splitlines()
    assert Path(file).is_relative_to(site)
    assert float(value) == pytest.approx(0.44094946, abs=1e-6)
    return backend, process.stderr


@pytest.mark.slow
@pytest.mark.xdist_group("packaging")
class TestInstall:
    def test_the_sdist_gives_a_wheel_with_kernels(self, sdist, tmp_path):
        succeeded(build_wheel(sdist, tmp_path))
        backend, warnings = install_and_use(tmp_path)
        assert backend == "cpu"
        assert "fastfuzzy" not in warnings

    def test_without_a_compiler_it_installs_and_warns_once(self, sdist, tmp_path):
        succeeded(build_wheel(sdist, tmp_path, CXX=str(tmp_path / "absent")))
        backend, warnings = install_and_use(tmp_path)
        assert backend == "reference"
        assert warnings.count("uses its slower reference back end") == 1
        assert "Install GCC or Clang" in warnings

    def test_a_strict_build_fails_without_a_compiler(self, sdist, tmp_path):
        process = build_wheel(
            sdist, tmp_path, CXX=str(tmp_path / "absent"), FASTFUZZY_STRICT_BUILD="1"
        )
        assert process.returncode != 0
        assert "fastfuzzy._cpu was not built" in process.stdout + process.stderr


@pytest.mark.parametrize(
    ("arch_list", "expected"),
    [
        ("8.0 9.0+PTX", "80-real;90"),
        ("7.5;8.6;", "75-real;86-real"),
        (" 9.0a, 12.0+PTX ", "90a-real;120"),
        ("Ampere;Hopper", "80-real;86;90"),
        ("Hopper+PTX", "90"),
    ],
)
def test_architectures_are_read_as_torch_reads_them(arch_list, expected):
    assert SETUP["cuda_architectures"](arch_list) == expected


@pytest.mark.parametrize("arch_list", ["sm_90", "8.0 90", "9.0+ptx"])
def test_a_misspelt_architecture_is_named(arch_list):
    with pytest.raises(ValueError, match="TORCH_CUDA_ARCH_LIST has"):
        SETUP["cuda_architectures"](arch_list)


@pytest.mark.parametrize(
    ("machine", "has_nvcc", "switch", "modules"),
    [
        ("aarch64", True, "", ["_cpu", "_cuda"]),
        ("aarch64", True, "0", ["_cpu"]),
        ("x86_64", False, "", ["_cpu", "_cpu_avx2", "_cpu_avx512"]),
    ],
)
def test_the_modules_suit_the_machine(tmp_path, monkeypatch, machine, has_nvcc, switch, modules):
    monkeypatch.setattr("platform.machine", lambda: machine)
    (tmp_path / "bin").mkdir()
    if has_nvcc:
        (tmp_path / "bin/nvcc").touch(mode=0o755)
    monkeypatch.delenv("CUDACXX", raising=False)
    monkeypatch.delenv("FASTFUZZY_CPU_CAPABILITY", raising=False)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setenv("FASTFUZZY_BUILD_CUDA", switch)
    assert [e.name for e in SETUP["extensions"]()] == [f"fastfuzzy.{name}" for name in modules]


def test_a_build_for_this_machine_has_one_instruction_set(monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    monkeypatch.setenv("FASTFUZZY_CPU_CAPABILITY", "avx2")
    assert SETUP["cpu_modules"]() == ["cpu_avx2"]
    monkeypatch.setenv("FASTFUZZY_CPU_CAPABILITY", "sse")
    with pytest.raises(ValueError, match=r"FASTFUZZY_CPU_CAPABILITY is 'SSE'.*AVX512"):
        SETUP["cpu_modules"]()
