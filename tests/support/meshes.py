"""Operands on a mesh of 8 CPU devices, and checks of a sharded program."""

import contextlib
import re

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding

import jax_rrconv as rr
from tests.support.checks import value_and_gradients
from tests.support.tolerance import assert_trees_close

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
MESH_TYPES = {"auto": (AUTO, AUTO), "explicit": (EXPLICIT, EXPLICIT), "mixed": (EXPLICIT, AUTO)}


def make_mesh(types=(AUTO, AUTO), shape=(2, 4)):
    return jax.make_mesh(shape, ("a", "b"), types, devices=jax.devices("cpu")[: np.prod(shape)])


@contextlib.contextmanager
def partitioner(shardy):
    before = jax.config.jax_use_shardy_partitioner
    jax.config.update("jax_use_shardy_partitioner", shardy)
    try:
        yield
    finally:
        jax.config.update("jax_use_shardy_partitioner", before)


def operands(names, spatial=(6, 5), window=(3, 3), width=1, batch=8, groups=80):
    rng, channels = np.random.default_rng(0), groups * width
    normal = lambda *shape: rng.standard_normal(shape, np.float32)
    arrays = {
        "x": normal(batch, *spatial, channels),
        "kernel": normal(*window, width, channels) / 3,
        "bias": normal(channels),
        "residual": normal(batch, *spatial, channels),
        "regions": rng.integers(3, size=(batch, *spatial), dtype=np.int32),
        "mask": rng.random((batch, *spatial)) < 0.5,
    }
    return {name: arrays[name] for name in ("x", "kernel", *names.split())}


def call(conv, **options):
    """The group count comes from the shapes, so that it suits a shard too."""
    groups = lambda a: a["x"].shape[-1] // a["kernel"].shape[-2]
    return lambda a, **more: conv(**a, feature_group_count=groups(a), **options, **more)


def quantized(x, kernel, bias, **options):
    scales = {"x_scale": 0.1, "kernel_scale": jnp.abs(bias) + 0.1, "out_scale": 1.0}
    int8 = lambda a: (8 * a).astype(jnp.int8)
    return rr.quantized_conv(int8(x), int8(kernel), **jax.lax.stop_gradient(scales), **options)


def inpainted(**arguments):
    y, mask = rr.partial_conv(**arguments)
    return y * mask[..., None]


def place(mesh, arrays, specs):
    return {name: jax.device_put(a, NamedSharding(mesh, specs[name])) for name, a in arrays.items()}


def step_of(conv):
    def step(a):
        if jax.eval_shape(conv, a).dtype == jnp.int8:
            return conv(a), {}
        return value_and_gradients(conv, a)

    return step


def collectives(text):
    return set(re.findall(r" (all-gather|all-reduce|all-to-all|collective-permute)\S*\(", text))


def check(step, sharded, wanted, allowed=("all-reduce",)):
    compiled = jax.jit(step).lower(sharded).compile()
    assert collectives(compiled.as_text()) <= set(allowed)
    results = compiled(sharded)
    as_floats = lambda tree: jax.tree.map(lambda a: np.asarray(a, np.float32), tree)
    assert_trees_close(as_floats(results), as_floats(wanted))
    return results, compiled.as_text()


def on_one_device(step, arrays):
    return jax.jit(step)(jax.device_put(arrays, jax.devices("cpu")[0]))
