"""Sizes that overflow a launch grid or a 32-bit offset.

The reference checks the first and the last corner of a large problem, outside which dy is zero.
"""

import os
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.support.cases import Case, grouped, on_all_paths, wide
from tests.support.checks import check_exact
from tests.support.paths import OPTIMIZED, native_rows, run_on

needs_memory = pytest.mark.skipif(
    os.environ.get("RRCONV_HUGE") != "1", reason="takes up to 40 GB; set RRCONV_HUGE=1"
)


def noise(shape, salt, count):
    """Integers below ``count``, from a hash of the coordinates: no wrapped offset repeats them."""
    state = jnp.uint32(salt)
    for axis in range(len(shape)):
        state = (state + lax.broadcasted_iota("uint32", shape, axis)) * np.uint32(0x9E3779B1)
        state ^= state >> 15
    return (state % count).astype("int32")


def corners(case):
    """For both corners, a box of inputs and the box of the outputs that read nothing outside it."""
    first, last = ([], []), ([], [])
    for size, taps in zip(case.shape[:-1], (1, *case.window), strict=True):
        inputs, outputs = (taps + 2, 3) if taps > 1 else (1, 1)
        if size <= inputs:
            inputs = outputs = size
        for i, length in enumerate((inputs, outputs)):
            first[i].append(slice(0, length))
            last[i].append(slice(size - length, size))
    return [tuple(map(tuple, corner)) for corner in (first, last)]


def check_corners(path, case):
    values = lambda shape, salt: (noise(shape, salt, 3) - 1).astype(case.dtype)

    @partial(jax.jit, compiler_options=OPTIMIZED)
    def make():
        chosen = jnp.zeros(case.shape[:-1], bool)
        for _, outputs in corners(case):
            chosen = chosen.at[outputs].set(True)
        dy = jnp.where(chosen[..., None], values((*chosen.shape, case.kernel_shape[-1]), 3), 0)
        regions = case.labels and noise(chosen.shape, 4, 9) // 7
        return values(case.shape, 1), values(case.kernel_shape, 2), dy, regions

    x, kernel, dy, regions = operands = make()
    y, dx, dkernel = run_on(path, case.step(path), *operands, optimized=True)

    wanted_dkernel, nonzero = 0, 0
    for inputs, outputs in corners(case):
        crop = lambda a, box=inputs: None if a is None else np.asarray(a[box])
        part = case.but(shape=crop(x).shape).reference
        sums = part.products(crop(x), np.asarray(kernel), crop(dy), crop(regions))
        inner = tuple(
            slice(o.start - i.start, o.stop - i.start) for i, o in zip(inputs, outputs, strict=True)
        )
        np.testing.assert_array_equal(crop(y, outputs), sums[0][inner])
        np.testing.assert_array_equal(crop(dx), sums[1])
        wanted_dkernel, nonzero = wanted_dkernel + sums[2], nonzero + np.count_nonzero(sums[1])
    np.testing.assert_array_equal(dkernel, wanted_dkernel)
    assert 0 < nonzero == jax.jit(jnp.count_nonzero)(dx)


half = partial(Case, dtype="bfloat16")
_1D, _2D = "sequence strip gemm", "small banded strip gemm"

_WIDE = {
    "65536-channels-1d": half((2, 4, 65536), (4,), _1D, padding="CAUSAL"),
    "65536-channels": half((2, 4, 4, 65536), (3, 3), _2D),
    "65536-images-1d": half((65536, 6, 4), (4,), _1D, padding="CAUSAL"),
    "65536-images": half((65536, 3, 4, 4), (3, 3), "tiny small strip gemm"),
    "65536-short-images": half((65536, 3, 4, 4), (3, 3), _2D, labels=None),
    "65536-images-5x5": half((65536, 3, 4, 8), (5, 5), "diagonal", only_tuned=True),
    "65536-images-rgb": half((65536, 3, 4, 3), (3, 3), "stencil", only_tuned=True),
    "65536-images-dense": grouped((65536, 3, 4, 4), (3, 3), 1),
    "65536-images-wide": wide((65536, 3, 4, 8), (3, 3), 1, only_tuned=True),
    "4096x4096": half((1, 4096, 4096, 4), (3, 3), "pixel small strip gemm"),
    "4096x4096-no-labels": half((1, 4096, 4096, 2), (3, 3), "banded", labels=None),
    "4096x4096-dense": grouped((1, 4096, 4096, 3), (3, 3), 1, 2, dtype="float16"),
    "4099-tokens": half((1, 4099, 10240), (4,), _1D, padding="CAUSAL"),
}

_HUGE = {
    "tokens": half((1, 524352, 8192), (4,), f"toeplitz {_1D}", padding="CAUSAL"),
    "one-image": half((1, 4100, 4100, 128), (3, 3), _2D),
    "one-image-no-labels": half((1, 4100, 4100, 128), (3, 3), _2D, labels=None),
    "many-images": half((4100, 64, 64, 128), (3, 3), _2D),
    "few-channels": half((1, 16400, 16400, 8), (3, 3), "pixel", only_tuned=True),
    "rgb": half((3, 16400, 16400, 3), (3, 3), "stencil", only_tuned=True),
    "5x5": half((1, 4100, 4100, 128), (5, 5), "diagonal", only_tuned=True),
    "one-image-groups": grouped((1, 4100, 4100, 128), (3, 3), 16, dtype="bfloat16"),
    "many-images-dense": wide((4100, 64, 64, 128), (3, 3), 1, dtype="bfloat16", only_tuned=True),
}

_SPREAD = {
    "1d": Case((2, 5, 8), (4,), _1D, dilation=2**18, padding="CAUSAL"),
    "2d": Case((2, 5, 6, 8), (3, 3), "strip gemm", dilation=(2**18, 2**17)),
    "dense": wide((2, 5, 6, 8), (3, 3), 1, dilation=(2**18, 2**17), only_tuned=True),
    "2d-near-the-limit": Case((2, 5, 6, 8), (3, 3), "tiny", dilation=(2**28, 2)),
    "strides": Case((2, 5, 6, 8), (3, 3), "tiny", strides=(2**29, 2)),
}


@pytest.mark.parametrize(("path", "case"), on_all_paths(_SPREAD))
def test_dilation_and_strides_far_beyond_the_image(path, case):
    check_exact(path, case)


@pytest.mark.parametrize(("path", "case"), on_all_paths(_WIDE))
@pytest.mark.by_value
def test_long_axes(path, case):
    check_corners(path, case)


@needs_memory
@pytest.mark.parametrize(("path", "case"), native_rows(on_all_paths(_HUGE)))
def test_more_than_2_to_the_31_elements(path, case):
    check_corners(path, case)
