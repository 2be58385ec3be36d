"""Loads the modules of native kernels, and describes the devices that they plan for."""

import dataclasses
import importlib
import pathlib
import re
from typing import Any

import jax
from jax.extend import backend

TARGET = "jax_rrconv_conv"
MIXER_TARGET = "jax_rrconv_mixer"
UPDATE_TARGET = "jax_rrconv_update"

_REBUILD = {
    "cuda": "With nvcc on the PATH, reinstall from source: "
    "RRCONV_CUDA=ON pip install --force-reinstall --no-deps .",
    "cpu": "With GCC or Clang, reinstall from source: pip install --force-reinstall --no-deps .",
}


def runtime_ffi_version() -> tuple[int, ...]:
    header = pathlib.Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()
    return tuple(map(int, re.findall(r"#define XLA_FFI_API_(?:MAJOR|MINOR) (\d+)", header)))


def load(platform: str = "cuda") -> tuple[Any, str]:
    name, rebuild = platform.upper(), _REBUILD[platform]
    try:
        module = importlib.import_module(f"jax_rrconv._{platform}_kernels")
    except ModuleNotFoundError:
        return None, f"jax_rrconv was built without {name} kernels. {rebuild}"
    except ImportError as error:
        return None, f"jax_rrconv's {name} module failed to load ({error}). {rebuild}"
    # Registering a handler that is newer than the runtime would break JAX's whole backend.
    if runtime_ffi_version() < module.FFI_API_VERSION:
        return (
            None,
            f"jax_rrconv was built against a newer jaxlib than the installed one. {rebuild}",
        )
    handlers = {TARGET: module.handler(), UPDATE_TARGET: module.update_handler()}
    if platform == "cuda":
        handlers[MIXER_TARGET] = module.mixer_handler()
    for target, handler in handlers.items():
        jax.ffi.register_ffi_target(target, handler, "CUDA" if platform == "cuda" else platform)
    return module, ""


cuda, unavailable_reason = load("cuda")
cpu, cpu_unavailable_reason = load("cpu")


def kernels(platform: str) -> tuple[Any, str]:
    """The module for ``"cuda"`` or ``"cpu"``, or None and the reason."""
    return (cuda, unavailable_reason) if platform == "cuda" else (cpu, cpu_unavailable_reason)


@dataclasses.dataclass(frozen=True)
class Device:
    platform: str
    gpu: Any = None  # with the CUDA kernels, the facts that they plan with


def find_device(platform: str, gpu: str | None = None) -> Device:
    """``gpu`` names a model. By default it is this machine's, or without one an H100."""
    if platform != "cuda" or cuda is None:
        return Device(platform)
    if gpu is None and "cuda" in backend.backends():
        present = jax.local_devices(backend="cuda")[0]
        return Device(platform, cuda.query_gpu(present.local_hardware_id))
    known = {model.name: model for model in cuda.known_gpus()}
    if gpu is not None and gpu not in list(known):
        raise ValueError(f"gpu={gpu!r} must be None or one of {', '.join(map(repr, known))}.")
    return Device(platform, known[gpu or "H100"])
