"""Calls that XLA, left to itself, gets wrong or aborts on. test_random_meshes.py has their kin."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_rrconv as rr
from tests.support.meshes import make_mesh, on_one_device, partitioner
from tests.support.tolerance import assert_trees_close

every_path = pytest.mark.parametrize("path", [None, "xla", "exported"])


def integers(*shape):
    return np.random.default_rng(0).integers(-2, 3, shape).astype(np.float32)


def on_mesh(function, x, shape, spec, path):
    """An export stands for a TPU: neither can call our partitioning rule."""
    function = jax.jit(partial(function, implementation="xla" if path == "xla" else None))
    x = jax.device_put(x, NamedSharding(make_mesh(shape=shape), spec))
    if path == "exported":
        function = jax.jit(jax.export.export(function, platforms=["cpu"])(x).call)
    return function(x)


@every_path
@pytest.mark.parametrize("shape", [(4, 2), (2, 4)])
def test_a_kernel_gradient_counts_a_repeated_shard_once(shape, path):
    def gradient(x, **options):
        loss = lambda kernel: (rr.grouped_conv(x, kernel, **options) ** 2).sum()
        return jax.grad(loss)(jnp.ones((3, 64, 64)))

    got = on_mesh(gradient, np.ones((2, 128, 64), np.float32), shape, P(None, "a"), path)
    # dy is 384 inside and 256 at both ends, of which an outer tap meets one.
    wanted = 2 * (126 * 384 + 256 * np.array([1, 2, 1]))
    np.testing.assert_array_equal(got, np.broadcast_to(wanted[:, None, None], got.shape))


@every_path
@pytest.mark.parametrize(
    ("length", "window", "labels", "options"),
    [
        (4, 7, None, {"strides": 2, "kernel_dilation": 3}),
        (8, 5, None, {"strides": 2}),
        (12, 15, None, {}),
        (8, 7, None, {"strides": 3, "kernel_dilation": 3}),
        (2, 2, [1, 1], {"strides": 3, "padding": "VALID"}),
    ],
)
def test_strides_over_short_shards(length, window, labels, options, path):
    x, kernel = integers(2, length, 64), integers(window, 64, 64)
    conv = lambda x, **more: rr.region_conv(x, kernel, labels, **options, **more)
    assert_trees_close(on_mesh(conv, x, (2, 4), P(None, "a"), path), on_one_device(conv, x))


@every_path
def test_an_input_gradient_with_space_and_channels_split(path):
    x, kernel = integers(1, 24, 2), integers(3, 2, 2)
    step = jax.grad(lambda x, **options: (rr.grouped_conv(x, kernel, **options) ** 2).sum())
    assert_trees_close(on_mesh(step, x, (2, 2), P(None, "a", "b"), path), on_one_device(step, x))


@every_path
def test_the_gradient_of_overlapping_maxima(path):
    x, pool = integers(2, 8, 4), {"pool_window": 3, "pool_strides": 1, "pool_padding": "SAME"}
    step = jax.grad(lambda x, **more: rr.conv_pool(x, integers(1, 4, 4), **pool, **more).sum())
    assert_trees_close(on_mesh(step, x, (2, 2), P(None, "a"), path), on_one_device(step, x))


@every_path
def test_mesh_axes_out_of_order(path):
    x, mixer = integers(2, 64, 16), partial(rr.causal_conv1d, kernel=integers(4, 16))
    got = on_mesh(mixer, x, (2, 4), P(None, ("b", "a")), path)
    assert_trees_close(got, on_one_device(mixer, x))


def test_the_older_partitioner_under_a_mesh():
    x, kernel, mesh = integers(8, 6, 6, 16), integers(3, 3, 1, 16), make_mesh()
    loss = lambda x, kernel: (rr.grouped_conv(x, kernel, feature_group_count=16) ** 2).sum()
    step = lambda x: jax.grad(loss, (0, 1))(x, kernel)
    with partitioner(shardy=False), jax.set_mesh(mesh):
        got = jax.jit(step)(jax.device_put(x, NamedSharding(mesh, P("a"))))
    assert_trees_close(got, on_one_device(step, x))


SUMS_OF_COTANGENTS = {
    "depthwise": partial(rr.region_conv, kernel=np.ones((3, 3, 1, 5), "f"), feature_group_count=5),
    "transposed": partial(rr.region_conv_transpose, kernel=np.ones((1, 1, 5, 5), "f")),
    "mixer": partial(rr.causal_conv1d, kernel=np.ones((40, 5), "f")),
}


@pytest.mark.parametrize("name", SUMS_OF_COTANGENTS)
def test_a_bias_gradient_from_a_cotangent_that_the_batch_shares(name):
    """Where XLA has the race, 10% or more of plain sums over a broadcast are wrong."""
    x, weights = np.zeros((13, 180, 257, 5), np.float32), integers(180, 257, 5)
    loss = lambda bias, x, w: (SUMS_OF_COTANGENTS[name](x, regions=None, bias=bias) * w[None]).sum()
    step = jax.jit(jax.grad(loss), compiler_options={"xla_backend_optimization_level": 3})
    operands = jax.device_put((np.zeros(5, np.float32), x, weights), jax.devices("cpu")[0])
    for _ in range(60):
        np.testing.assert_array_equal(step(*operands), 13 * weights.sum((0, 1)))
