"""The build backend: scikit-build-core's, with nvcc as a requirement on machines that need it."""

import importlib.metadata
import os
import sys
from typing import Any

import cuda_build
from scikit_build_core import build

build_sdist = build.build_sdist
get_requires_for_build_sdist = build.get_requires_for_build_sdist
prepare_metadata_for_build_wheel = build.prepare_metadata_for_build_wheel
prepare_metadata_for_build_editable = build.prepare_metadata_for_build_editable


def _installed(package: str, file: str) -> str:
    # The Makefile builds outside pip's isolation, with these packages in a folder of their own.
    folders = [*filter(None, [os.environ.get("RRCONV_BUILD_PACKAGES")]), *sys.path]
    for found in importlib.metadata.distributions(name=package, path=folders):
        return str(found.locate_file(file))
    raise SystemExit(f"The build needs {package}. Install it, or let pip isolate the build.")


def _nvcc_from_pypi() -> str:
    toolkit = _installed("nvidia-cuda-nvcc", f"nvidia/cu{cuda_build.PYPI_CUDA}")
    # This nvcc looks for its runtime in lib64, and the packages put it in lib.
    os.environ["CUDAFLAGS"] = f'{os.environ.get("CUDAFLAGS", "")} "-L{toolkit}/lib"'
    return f"{toolkit}/bin/nvcc"


def _tell_cmake() -> None:
    os.environ["RRCONV_FFI_HEADERS"] = _installed("jaxlib", "jaxlib/include")
    chosen = cuda_build.choose()
    if isinstance(chosen, str):
        print(f"jax_rrconv: no CUDA kernels, since {chosen}")
        os.environ["RRCONV_CUDA"] = "OFF"
        return
    nvcc = os.environ["CUDACXX"] = chosen.nvcc or _nvcc_from_pypi()
    if chosen.gpus:
        os.environ.setdefault("CUDAARCHS", chosen.architectures(nvcc))


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    return build.get_requires_for_build_wheel(config_settings) + cuda_build.requirements()


def get_requires_for_build_editable(config_settings: Any = None) -> list[str]:
    return build.get_requires_for_build_editable(config_settings) + cuda_build.requirements()


def build_wheel(*args: Any, **kwargs: Any) -> str:
    _tell_cmake()
    return build.build_wheel(*args, **kwargs)


def build_editable(*args: Any, **kwargs: Any) -> str:
    _tell_cmake()
    return build.build_editable(*args, **kwargs)
