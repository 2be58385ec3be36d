"""Whether this machine's GPUs and driver can run the CUDA kernels, and if not what mends that."""

import ctypes
import dataclasses
import functools
import importlib.metadata
import json
import re
import shlex
from typing import Any

import jax
from jax.extend import backend

OLDEST_ARCHITECTURE = 80
# The CUDA whose compiler a build takes from PyPI, on a machine without nvcc.
_PYPI_CUDA = 13

Version = tuple[int, int]


@dataclasses.dataclass(frozen=True)
class Machine:
    gpus: tuple[tuple[str, int], ...]  # the name of each that JAX sees, and 90 for sm_90
    driver: Version | None  # the newest CUDA that it runs


@functools.cache
def driver_version() -> Version | None:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    return (version.value // 1000, version.value % 1000 // 10) if version.value else None


def local_gpus() -> list[Any]:
    return jax.local_devices(backend="cuda") if "cuda" in backend.backends() else []


def this_machine() -> Machine:
    gpus = [(gpu.device_kind, int(gpu.compute_capability.replace(".", ""))) for gpu in local_gpus()]
    return Machine(tuple(gpus), driver_version() if gpus else None)


def _installation_record(name: str) -> str:
    installed = next(iter(importlib.metadata.distributions(name="jax_rrconv")), None)
    return (installed and installed.read_text(name)) or ""


def install_command() -> str:
    """That of the installer which put this package here. An environment of uv's has no pip."""
    return "uv pip install" if _installation_record("INSTALLER").strip() == "uv" else "pip install"


@functools.cache
def reinstall_command() -> str:
    """Builds the package again, from where it was taken or else from the current folder."""
    origin = json.loads(_installation_record("direct_url.json") or "{}")
    source = origin["url"] if "dir_info" in origin else "."
    if vcs := origin.get("vcs_info"):
        source = f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}"
    editable = "-e " if origin.get("dir_info", {}).get("editable") else ""
    options = "--force-reinstall --no-deps --no-cache-dir"  # uv knows them too
    return f"{install_command()} {options} {editable}{shlex.quote(source)}"


def _rebuild(machine: Machine) -> str:
    wanted = sorted({architecture for _, architecture in machine.gpus})
    architectures = f"CUDAARCHS={shlex.quote(';'.join(map(str, wanted)))} " if wanted else ""
    command = f"RRCONV_CUDA=ON {architectures}{reinstall_command()}"
    if machine.driver is not None and machine.driver[0] < _PYPI_CUDA:
        return f"With the nvcc of CUDA {machine.driver[0]} on the PATH, run: {command}"
    return f"Run: {command}"


def _code_for(architecture: int, built: str) -> set[str]:
    """Of a build's ``"real"`` machine code and ``"virtual"`` PTX, those that suit the GPU."""
    kinds = set()
    for digits, suffix, kind in re.findall(r"(\d+)([af]?)(?:-(\w+))?", built):
        # Machine code runs on later GPUs of its major version, and PTX on all later ones. The
        # suffix "f" limits PTX to that major version too, and "a" limits both to one GPU.
        number = int(digits)
        if number > architecture or (suffix == "a" and number != architecture):
            continue
        is_related = number // 10 == architecture // 10
        if kind != "virtual" and is_related:
            kinds.add("real")
        if kind != "real" and (is_related or not suffix):
            kinds.add("virtual")
    return kinds


def obstacle(machine: Machine, module: Any, load_error: str) -> str:
    """Why the kernels cannot run on all of the machine's GPUs, or nothing.

    A program is lowered once for all its devices, so one GPU that cannot run them decides.
    """
    for name, architecture in machine.gpus:
        if architecture < OLDEST_ARCHITECTURE:
            has_newer = any(other >= OLDEST_ARCHITECTURE for _, other in machine.gpus)
            return (
                f"the CUDA kernels need a GPU of sm_{OLDEST_ARCHITECTURE} or later, and the {name} "
                f"is sm_{architecture}.{' Hide it with CUDA_VISIBLE_DEVICES.' * has_newer}"
            )
    if module is None:
        return f"{load_error} {_rebuild(machine)}"
    for name, architecture in machine.gpus:
        kinds = _code_for(architecture, module.ARCHITECTURES)
        if not kinds:
            return (
                f"jax_rrconv was built for the architectures {module.ARCHITECTURES}, and has no "
                f"code for the {name}, which is sm_{architecture}. {_rebuild(machine)}"
            )
        # Machine code runs on any driver of its major version. PTX needs one as new as nvcc.
        needed = (module.CUDA_VERSION[0], 0) if "real" in kinds else module.CUDA_VERSION
        if machine.driver is not None and machine.driver < needed:
            return (
                f"on the {name}, this build needs a driver for CUDA {needed[0]}.{needed[1]}, and "
                f"the one here runs CUDA {machine.driver[0]}.{machine.driver[1]}. Update it, or "
                f"build again. {_rebuild(machine)}"
            )
    return ""
