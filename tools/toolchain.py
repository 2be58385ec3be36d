"""Finds what a build needs: jaxlib's headers and, if there are GPUs to build for, an nvcc.

It needs only the standard library, so that the Makefile can ask it before anything is installed.
"""

import dataclasses
import importlib.metadata
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile

OLDEST_ARCHITECTURE = 80
OLDEST_CUDA = 12
# The only major version whose compiler is on PyPI.
PYPI_CUDA = 13
# Before 13.2, rsqrt clashes with that of glibc 2.42. Machine code runs on any driver of CUDA 13.
FROM_PYPI = (f"cuda-toolkit[nvcc,cccl,cudart,crt,nvvm]=={PYPI_CUDA}.*,>={PYPI_CUDA}.2",)


def _run(tool: str, *arguments: str) -> str | None:
    """What a tool prints, or None if it is missing or fails. As in CMake, it may have flags."""
    command = [*([tool] if os.path.exists(tool) else shlex.split(tool)), *arguments]
    if shutil.which(command[0]) is None:
        return None
    finished = subprocess.run(command, capture_output=True, text=True, check=False)
    return finished.stdout if finished.returncode == 0 else None


def _output(tool: str, *arguments: str) -> str:
    return _run(tool, *arguments) or ""


def gpu_architectures() -> list[int]:
    """Those of this machine, as 90 for sm_90, even if CUDA_VISIBLE_DEVICES hides its GPUs."""
    listed = _output("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
    return sorted({int(major + minor) for major, minor in re.findall(r"(\d+)\.(\d)", listed)})


def driver_cuda() -> tuple[int, int] | None:
    """The newest CUDA that the driver runs."""
    found = re.search(r"CUDA (?:UMD )?Version *: (\d+)\.(\d+)", _output("nvidia-smi"))
    return (int(found[1]), int(found[2])) if found else None


def jax_extra() -> str:
    """The extra that gives JAX this machine's GPUs, if it has any."""
    driver = driver_cuda()
    if sys.platform != "linux" or driver is None or driver[0] < OLDEST_CUDA:
        return ""
    # CUDA 13 has no code for GPUs before sm_75.
    return "cuda12" if driver[0] == 12 or min(gpu_architectures(), default=75) < 75 else "cuda13"


def _system_nvcc() -> tuple[str, int]:
    """Its command and major version, which is 0 if there is none."""
    toolkit = os.path.join(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    nvcc = os.environ.get("CUDACXX") or shutil.which("nvcc") or os.path.join(toolkit, "nvcc")
    found = re.search(r"release (\d+)\.", _output(nvcc, "--version"))
    return nvcc, int(found[1]) if found else 0


@dataclasses.dataclass(frozen=True)
class CudaBuild:
    nvcc: str | None  # None takes it from `requirements`
    requirements: tuple[str, ...] = ()
    gpus: tuple[int, ...] = ()  # none for a build that should run elsewhere too

    def architectures(self, nvcc: str) -> str:
        """As CMake spells them. A GPU that is newer than the compiler gets PTX."""
        known = re.findall(r"sm_(\d+)", _output(nvcc, "--list-gpu-code"))
        nearest = [max(n for n in map(int, known) if n <= gpu) for gpu in self.gpus]
        pairs = zip(nearest, self.gpus, strict=True)
        return ";".join(f"{n}-{'real' if n == gpu else 'virtual'}" for n, gpu in pairs)


def _compiles(nvcc: str) -> bool:
    """Whether its headers agree with this machine's C library and compiler."""
    host = ["-ccbin", os.environ["CUDAHOSTCXX"]] if os.environ.get("CUDAHOSTCXX") else []
    with tempfile.NamedTemporaryFile(suffix=".cu") as empty, tempfile.TemporaryDirectory() as out:
        return _run(nvcc, *host, "-c", empty.name, "-odir", out) is not None


def choose() -> CudaBuild | str:
    """The build that RRCONV_CUDA asks for on this machine, or why there is none."""
    mode = os.environ.get("RRCONV_CUDA", "AUTO").upper() or "AUTO"
    if mode in ("OFF", "0", "FALSE", "NO"):
        return "RRCONV_CUDA is OFF"
    if mode in ("ON", "1", "TRUE", "YES"):
        nvcc, major = _system_nvcc()
        is_usable = major >= OLDEST_CUDA and _compiles(nvcc)
        return CudaBuild(nvcc) if is_usable else CudaBuild(None, FROM_PYPI)
    if mode != "AUTO":
        raise SystemExit(f"RRCONV_CUDA={mode} must be AUTO, ON or OFF.")

    gpus = tuple(gpu for gpu in gpu_architectures() if gpu >= OLDEST_ARCHITECTURE)
    if sys.platform != "linux" or not gpus:
        return f"they need Linux and an NVIDIA GPU of sm_{OLDEST_ARCHITECTURE} or later"
    (nvcc, major), driver = _system_nvcc(), driver_cuda() or (PYPI_CUDA, 0)
    if OLDEST_CUDA <= major <= driver[0] and _compiles(nvcc):
        return CudaBuild(nvcc, gpus=gpus)
    if driver[0] < PYPI_CUDA:
        return f"the driver runs only CUDA {driver[0]}, for which there is no usable nvcc"
    return CudaBuild(None, FROM_PYPI, gpus)


def requirements() -> list[str]:
    build = choose()
    return [] if isinstance(build, str) else list(build.requirements)


def _installed(package: str, file: str) -> str:
    # The Makefile builds outside pip's isolation, with these packages in a folder of their own.
    folders = [*filter(None, [os.environ.get("RRCONV_BUILD_PACKAGES")]), *sys.path]
    for found in importlib.metadata.distributions(name=package, path=folders):
        return str(found.locate_file(file))
    raise SystemExit(f"The build needs {package}. Install it, or let pip isolate the build.")


def _nvcc_from_pypi() -> str:
    toolkit = _installed("nvidia-cuda-nvcc", f"nvidia/cu{PYPI_CUDA}")
    # This nvcc looks for its runtime in lib64, and the packages put it in lib.
    os.environ["CUDAFLAGS"] = f'{os.environ.get("CUDAFLAGS", "")} "-L{toolkit}/lib"'
    return f"{toolkit}/bin/nvcc"


def tell_cmake() -> None:
    """Sets the variables that CMake reads, itself or through pyproject.toml."""
    os.environ["RRCONV_FFI_HEADERS"] = _installed("jaxlib", "jaxlib/include")
    build = choose()
    if isinstance(build, str):
        print(f"jax_rrconv: no CUDA kernels, since {build}")
        os.environ["RRCONV_CUDA"] = "OFF"
        return
    nvcc = os.environ["CUDACXX"] = build.nvcc or _nvcc_from_pypi()
    if build.gpus:
        os.environ.setdefault("CUDAARCHS", build.architectures(nvcc))


if __name__ == "__main__":
    print(jax_extra() if sys.argv[1] == "jax-extra" else "\n".join(requirements()), end="")
