"""What a build chooses on each kind of machine, with stand-ins for nvidia-smi and nvcc."""

import importlib
import os
import pathlib
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="CUDA builds need Linux")
PYPI = "cuda-toolkit[nvcc,cccl,cudart,crt,nvvm]==13.*,>=13.2"


@pytest.fixture
def toolchain(monkeypatch):
    monkeypatch.syspath_prepend(pathlib.Path(__file__).parents[2] / "tools")
    return importlib.import_module("toolchain")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    folder = tmp_path / "a folder"
    folder.mkdir()
    for name in ("RRCONV_CUDA", "CUDACXX", "CUDAARCHS", "CUDAFLAGS", "RRCONV_FFI_HEADERS"):
        monkeypatch.setenv(name, "")  # so that the test's own changes to it are undone
        monkeypatch.delenv(name)
    monkeypatch.setenv("PATH", str(folder))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))

    def tool(name, option, with_option, otherwise, status=0):
        script = f'case "$1" in {option}*) echo "{with_option}";; *) echo "{otherwise}";; esac'
        (folder / name).write_text(f"#!/bin/sh\n{script}\nexit {status}\n")
        (folder / name).chmod(0o755)

    def equip(gpus="", driver="CUDA Version: 13.0", nvcc=None, mode=None, status=0, clashes=False):
        if gpus:
            header = f"| NVIDIA-SMI 580.65.06  Driver Version: 580.65.06  {driver}  |"
            tool("nvidia-smi", "--query-gpu", "\n".join(gpus.split()), header, status)
        if nvcc:
            version = f"Cuda compilation tools, release {nvcc}, V{nvcc}.88"
            tool("nvcc", "--list-gpu-code", "sm_75\nsm_80\nsm_86\nsm_89\nsm_90", version)
        if clashes:
            script = folder / "nvcc"
            script.write_text(
                script.read_text().replace("case", '[ "$1" = -c ] && exit 1\ncase', 1)
            )
        if mode:
            monkeypatch.setenv("RRCONV_CUDA", mode)
        return str(folder / "nvcc")

    return equip


@pytest.mark.parametrize(
    ("facts", "reason"),
    [
        ({}, "NVIDIA GPU"),
        ({"nvcc": "13.0"}, "NVIDIA GPU"),
        ({"gpus": "7.5", "nvcc": "13.0"}, "sm_80 or later"),
        ({"gpus": "9.0", "status": 9}, "NVIDIA GPU"),  # nvidia-smi cannot reach the driver
        ({"gpus": "9.0", "mode": "off"}, "OFF"),
        ({"gpus": "8.0", "driver": "CUDA Version: 12.4"}, "only CUDA 12"),
        ({"gpus": "8.0", "driver": "CUDA Version: 12.4", "nvcc": "13.0"}, "only CUDA 12"),
    ],
)
def test_a_machine_that_cannot_run_the_kernels_downloads_nothing(toolchain, machine, facts, reason):
    machine(**facts)
    assert reason in toolchain.choose() and toolchain.requirements() == []


@pytest.mark.parametrize(
    "facts",
    [
        {"gpus": "9.0"},
        {"gpus": "8.9", "driver": "CUDA UMD Version: 13.3"},
        {"gpus": "9.0", "nvcc": "11.5"},
        {"gpus": "9.0", "nvcc": "13.0", "clashes": True},
        {"mode": "ON"},
        {"mode": "ON", "nvcc": "13.0", "clashes": True},
    ],
)
def test_without_a_usable_nvcc_a_new_one_comes_from_pypi(toolchain, machine, facts):
    machine(**facts)
    assert toolchain.requirements() == [PYPI]


@pytest.mark.parametrize(
    ("facts", "architectures"),
    [
        ({"gpus": "9.0 9.0", "nvcc": "13.0"}, "90-real"),
        (
            {"gpus": "7.5 8.9 8.0", "nvcc": "12.4", "driver": "CUDA Version: 12.2"},
            "80-real;89-real",
        ),
        ({"gpus": "12.0", "nvcc": "12.4"}, "90-virtual"),
        ({"gpus": "8.6", "nvcc": "13.0", "mode": "ON"}, None),
    ],
)
def test_cmake_gets_the_system_nvcc_and_numbers_for_gpus_that_cuda_cannot_see(
    toolchain, machine, monkeypatch, facts, architectures
):
    nvcc = machine(**facts)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert toolchain.requirements() == []
    toolchain.tell_cmake()
    assert (os.environ["CUDACXX"], os.environ.get("CUDAARCHS")) == (nvcc, architectures)


@pytest.mark.parametrize(
    ("facts", "extra"),
    [
        ({}, ""),
        ({"gpus": "7.5", "driver": "CUDA UMD Version: 13.3"}, "cuda13"),
        ({"gpus": "9.0", "driver": "CUDA Version: 12.8"}, "cuda12"),
        ({"gpus": "7.0"}, "cuda12"),
    ],
)
def test_jax_gets_the_gpu_support_that_the_machine_runs(toolchain, machine, facts, extra):
    machine(**facts)
    assert toolchain.jax_extra() == extra


def test_an_unknown_mode_is_an_error(toolchain, machine):
    machine(mode="maybe")
    with pytest.raises(SystemExit, match="must be AUTO, ON or OFF"):
        toolchain.choose()
