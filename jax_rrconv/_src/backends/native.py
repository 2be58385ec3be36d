"""Loads the modules of native kernels, and describes the devices that they plan for."""

import dataclasses
import importlib
import json
import pathlib
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax

from jax_rrconv._src.backends import cuda_support

TARGET = "jax_rrconv_conv"
MIXER_TARGET = "jax_rrconv_mixer"
UPDATE_TARGET = "jax_rrconv_update"
STATISTIC_TARGET = "jax_rrconv_statistic"
TARGETS = TARGET, MIXER_TARGET, UPDATE_TARGET, STATISTIC_TARGET
NATIVE_PLATFORMS = ("cpu", "cuda")
# What `python -m benchmarks.fit` found, in a file for each platform and architecture.
COSTS = pathlib.Path(__file__).with_name("costs")


def runtime_ffi_version() -> tuple[int, ...]:
    header = pathlib.Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()
    return tuple(map(int, re.findall(r"#define XLA_FFI_API_(?:MAJOR|MINOR) (\d+)", header)))


def load(platform: str = "cuda") -> tuple[Any, str]:
    """The module for ``"cuda"`` or ``"cpu"``, or None and the reason."""
    name = platform.upper()
    try:
        module = importlib.import_module(f"jax_rrconv._{platform}_kernels")
    except ModuleNotFoundError:
        return None, f"jax_rrconv was built without {name} kernels."
    except ImportError as error:
        return None, f"jax_rrconv's {name} module failed to load ({error})."
    # Registering a handler that is newer than the runtime would break JAX's whole backend.
    if runtime_ffi_version() < module.FFI_API_VERSION:
        return None, "jax_rrconv was built against a newer jaxlib than the installed one."
    for target, handler in zip(TARGETS, module.HANDLERS, strict=True):
        jax.ffi.register_ffi_target(target, handler, "CUDA" if platform == "cuda" else platform)
    for file in COSTS.glob(f"{platform}-*.json"):
        module.set_costs(int(file.stem.partition("-")[2]), json.loads(file.read_text()))
    return module, ""


cuda, unavailable_reason = load("cuda")
cpu, cpu_unavailable_reason = load("cpu")


class Work(NamedTuple):
    """What a kernel has to do for a call. core/cost.h explains the counts and the traits."""

    kernel: str
    counts: Mapping[str, float]
    traits: Mapping[str, float]


@dataclasses.dataclass(frozen=True)
class Device:
    platform: str
    kernels: Any = None  # the platform's module, if it can run here
    obstacle: str = ""  # if it cannot: why, and what mends that
    gpu: Any = None  # with the CUDA kernels, the facts that they plan with

    @property
    def scale(self) -> tuple[int, int]:
        """The architecture whose costs apply, and the processors that share the work."""
        return (self.gpu.architecture, self.gpu.multiprocessors) if self.gpu else (0, 1)

    def estimate(self, work: Work) -> float:
        """In microseconds."""
        return float(self.kernels.estimate(*work, *self.scale))


def find_device(platform: str, gpu: str | None = None) -> Device:
    """``gpu`` names a model. By default it is this machine's, or without one an H100."""
    if platform == "cpu" and cpu is None:
        mend = f"With GCC or Clang, run: {cuda_support.reinstall_command()}"
        return Device(platform, obstacle=f"{cpu_unavailable_reason} {mend}")
    if platform != "cuda":
        return Device(platform, cpu if platform == "cpu" else None)
    machine = cuda_support.this_machine() if gpu is None else cuda_support.Machine((), None)
    if obstacle := cuda_support.obstacle(machine, cuda, unavailable_reason):
        return Device(platform, obstacle=obstacle)
    if gpu is None and (present := cuda_support.local_gpus()):
        return Device(platform, cuda, gpu=cuda.query_gpu(present[0].local_hardware_id))
    known = {model.name: model for model in cuda.known_gpus()}
    if gpu is not None and gpu not in list(known):
        raise ValueError(f"gpu={gpu!r} must be None or one of {', '.join(map(repr, known))}.")
    return Device(platform, cuda, gpu=known[gpu or "H100"])
