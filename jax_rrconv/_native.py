"""Loads the modules of native kernels, or keeps the reason why one cannot be used."""

import importlib
import pathlib
import re
from typing import Any

import jax

TARGET = "jax_rrconv_conv"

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
    jax.ffi.register_ffi_target(
        TARGET, module.handler(), platform="CUDA" if platform == "cuda" else platform
    )
    return module, ""


cuda, unavailable_reason = load("cuda")
cpu, cpu_unavailable_reason = load("cpu")


def kernels(platform: str) -> tuple[Any, str]:
    """The module for ``"cuda"`` or ``"cpu"``, or None and the reason."""
    return (cuda, unavailable_reason) if platform == "cuda" else (cpu, cpu_unavailable_reason)
