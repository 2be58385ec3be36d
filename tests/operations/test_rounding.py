"""An input gradient that is a sum of several is rounded to a half type once."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_rrconv as rr
from tests.support.sampling import EXHAUSTIVE

RNG = np.random.default_rng(0)


def check_input_gradient(conv, x_shape, kernel_shape):
    """Sums of these integers are exact in float32, and parts of them are not in bfloat16."""
    x, kernel = np.zeros(x_shape, np.float32), np.float32(RNG.integers(-9, 10, kernel_shape))
    dy = np.float32(RNG.integers(-255, 256, jax.eval_shape(conv, x, kernel).shape))
    gradient = jax.jit(lambda x, kernel, dy: jax.vjp(conv, x, kernel)[1](dy)[0])
    half = partial(jnp.asarray, dtype=jnp.bfloat16)
    got, wanted = gradient(half(x), half(kernel), half(dy)), half(gradient(x, kernel, dy))
    np.testing.assert_array_equal(np.float32(got), np.float32(wanted))


@pytest.mark.parametrize("path", [None, "xla"])
def test_a_periodic_transposed_convolution(path):
    x, kernel = (
        jnp.bfloat16(np.reshape([256, 1, 0, -256], (1, 4, 1))),
        jnp.ones((3, 1, 1), "bfloat16"),
    )
    y = rr.region_conv_transpose(x, kernel, padding_mode="wrap", implementation=path)
    assert y.ravel().tolist() == [1, 256, -255, 0]


@pytest.mark.parametrize("seed", range(60 if EXHAUSTIVE else 12))
def test_copies_in_the_padding(seed):
    rng = np.random.default_rng(seed)
    rank, groups = rng.integers(1, 3), int(rng.choice([1, 16]))
    each = lambda *choices: tuple(rng.choice(choices, rank).tolist())
    spatial = each(10, 17, 24) if seed % 4 else each(9)
    options = {
        "strides": each(1, 1, 2, 3),
        "kernel_dilation": each(1, 1, 2),
        "padding": list(zip(each(-1, 0, 1, 3, 12), each(0, 1, 2, 4), strict=True)),
        "padding_mode": each("wrap", "reflect", "symmetric", "edge", "zeros"),
        "implementation": "xla" if seed % 3 == 0 else None,
    }
    labels = rng.integers(2, size=(2, *spatial)) if seed % 2 else None
    conv = partial(rr.region_conv, regions=labels, feature_group_count=groups, **options)
    check_input_gradient(conv, (2, *spatial, 16), (*each(1, 2, 3, 4), 16 // groups, 16))


@pytest.mark.parametrize("layouts", [("NHWC", "HWIO", "NHWC"), ("NCHW", "HWIO", "NCHW")])
def test_a_channel_multiplier(layouts):
    conv = partial(rr.grouped_conv, feature_group_count=2, dimension_numbers=layouts)
    shape = tuple({"N": 2, "H": 32, "W": 32, "C": 2}[axis] for axis in layouts[0])
    check_input_gradient(conv, shape, (3, 3, 1, 6))


def test_an_input_that_several_kernels_share():
    conv = jax.vmap(partial(rr.grouped_conv, feature_group_count=16), (None, 0))
    check_input_gradient(conv, (2, 9, 9, 16), (3, 3, 3, 1, 16))
