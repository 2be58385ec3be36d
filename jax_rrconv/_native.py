"""Loads the CUDA module, or keeps the reason why it cannot be used."""

import importlib
import pathlib
import re
from typing import Any

import jax

TARGET = "jax_rrconv_conv"

_REBUILD = (
    "With nvcc on the PATH, reinstall from source: "
    "RRCONV_CUDA=ON pip install --force-reinstall --no-deps ."
)


def runtime_ffi_version() -> tuple[int, ...]:
    header = pathlib.Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()
    return tuple(map(int, re.findall(r"#define XLA_FFI_API_(?:MAJOR|MINOR) (\d+)", header)))


def load() -> tuple[Any, str]:
    try:
        module = importlib.import_module("jax_rrconv._cuda_kernels")
    except ModuleNotFoundError:
        return None, f"jax_rrconv was built without CUDA. {_REBUILD}"
    except ImportError as error:
        return None, f"jax_rrconv's CUDA module failed to load ({error}). {_REBUILD}"
    # Registering a handler that is newer than the runtime would break JAX's whole backend.
    if runtime_ffi_version() < module.FFI_API_VERSION:
        return (
            None,
            f"jax_rrconv was built against a newer jaxlib than the installed one. {_REBUILD}",
        )
    jax.ffi.register_ffi_target(TARGET, module.handler(), platform="CUDA")
    return module, ""


cuda, unavailable_reason = load()
