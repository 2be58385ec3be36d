"""``python -m jax_rrconv`` prints what a bug report needs, and checks a convolution on each device.

It exits with 1 if a check fails. A device that takes the XLA path and is right does not fail.
"""

import importlib.metadata
import platform
import re
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.extend import backend

import jax_rrconv as rr
from jax_rrconv._src.backends import cuda_support, native


def _packages() -> dict[str, str]:
    found = {package.name: package.version for package in importlib.metadata.distributions()}
    wanted = re.compile(r"jax|jaxlib|jax[-_].*[-_]plugin|numpy|flax")
    return {name: found[name] for name in sorted(filter(wanted.fullmatch, map(str, found)))}


def _installation() -> Iterator[str]:
    yield f"jax_rrconv {rr.__version__}, Python {platform.python_version()}, {platform.platform()}"
    yield ", ".join(f"{name} {version}" for name, version in _packages().items())
    yield f"CPU kernels: {'built' if native.cpu else native.cpu_unavailable_reason}"
    if native.cuda is None:
        yield f"CUDA kernels: {native.unavailable_reason}"
    else:
        major, minor = native.cuda.CUDA_VERSION
        yield f"CUDA kernels: built for {native.cuda.ARCHITECTURES} with CUDA {major}.{minor}"
    driver = cuda_support.driver_version()
    yield "NVIDIA driver: " + (f"runs CUDA {driver[0]}.{driver[1]}" if driver else "none")


def _why_jax_sees_no_gpu(driver: cuda_support.Version) -> str:
    if any("cuda" in name for name in _packages()):
        return "Look at CUDA_VISIBLE_DEVICES and JAX_PLATFORMS, and at any warning above."
    if driver[0] < 12:
        return "It needs a driver for CUDA 12 or later."
    return f"Run: {cuda_support.install_command()} 'jax[cuda{min(driver[0], 13)}]'"


def _check(device: Any) -> tuple[bool, str]:
    """Whether a labelled convolution is right, and what ran. Sums of small integers are exact."""
    random = np.random.default_rng(0)
    x, kernel = (random.integers(-3, 4, s).astype(np.float32) for s in [(64, 32), (5, 1, 32)])
    regions = np.arange(64) // 7
    wanted = np.zeros_like(x)
    for out, tap in np.ndindex(len(x), len(kernel)):
        if 0 <= (source := out + tap - 2) < len(x) and regions[source] == regions[out]:
            wanted[out] += kernel[tap, 0] * x[source]

    conv = lambda x: rr.region_conv(x, kernel, regions, feature_group_count=32)
    placed = jax.device_put(x, device)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # the report says it
        is_right = np.array_equal(jax.jit(conv)(placed), wanted)
    (choice,) = rr.explain(conv, placed)
    return is_right, f"runs {choice.kernel}, and the result is {'right' if is_right else 'WRONG'}"


def main() -> int:
    print(*_installation(), sep="\n")
    if (driver := cuda_support.driver_version()) and not cuda_support.local_gpus():
        print(f"JAX sees no GPU. {_why_jax_sees_no_gpu(driver)}")
    failures = 0
    for name in backend.backends():
        for device in jax.local_devices(backend=name):
            try:
                is_right, outcome = _check(device)
            except jax.errors.JaxRuntimeError as error:
                is_right, outcome = False, f"FAILED: {error}"
            print(f"{device} ({device.device_kind}): {outcome}")
            failures += not is_right
        if obstacle := native.find_device(name).obstacle:
            print(f"  The native kernels do not run there: {obstacle}")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
