"""JAX's persistent compilation cache tells sharded calls apart, and still finds unchanged ones."""

import json
import os
import pathlib
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_rrconv as rr
from jax_rrconv._src.backends import native

_FORWARD = {
    "activation": ("relu", "gelu"),
    "padding": ([(2, 0)], [(0, 2)]),
    "kernel_dilation": (1, 2),
    "strides": (4, 5),
    "pad_label": (0, 1),
    "precision": ("default", "highest"),
    "implementation": (None, "native"),
}
# A direction, an option and two values of it that leave every shape as it is.
PAIRS = [("forward", name, values) for name, values in _FORWARD.items()] + [
    *((d, "padding", _FORWARD["padding"]) for d in ("input_grad", "kernel_grad")),
    ("backward", "activation", ("relu", "gelu")),
    ("pool", "pool", ("max", "avg")),
    ("pool", "pool_padding", ([(1, 0)], [(0, 1)])),
    ("pool", "pool_window", (2, 3)),
    ("int8", "activation", (None, "relu")),
]


def call(direction, options, x, kernel, regions):
    options = {"feature_group_count": 16} | options
    if direction == "pool":
        return rr.conv_pool(x, kernel, **{"pool_window": 3, "pool_strides": 3} | options)
    if direction == "int8":  # With two batch axes, the XLA path is split by our rule too.
        x, kernel = jnp.int8(9 * x).reshape(2, 2, 4, 16), jnp.int8(kernel)
        return rr.quantized_conv(x, kernel, x_scale=1, kernel_scale=1, out_scale=1, **options)
    y, pull = jax.vjp(lambda *values: rr.region_conv(*values, regions, **options), x, kernel)
    dx, dkernel = pull(x[:, : y.shape[1]])
    results = {"forward": y, "input_grad": dx, "kernel_grad": dkernel}
    return results.get(direction, jnp.append(dx, dkernel))


def run_all(values):
    """Prints, for these values of each pair, the result and whether the cache had the program."""
    hits = []
    jax.monitoring.register_event_listener(lambda event, **_: hits.append("cache_hits" in event))
    mesh, rng = Mesh(jax.devices("cpu"), "batch"), np.random.default_rng(0)
    x, kernel = rng.standard_normal((2, 8, 16), "f"), rng.standard_normal((3, 1, 16), "f")
    regions = np.int32([[0, 0, 0, 0, 1, 1, 1, 1]] * 2)
    specs = [NamedSharding(mesh, spec) for spec in (P("batch"), P(), P("batch"))]
    rows = []
    for i, (direction, name, pair) in enumerate(PAIRS):
        for value in values:
            # Programs of different pairs differ in this constant.
            f = lambda *a, d=direction, o={name: pair[value]}, i=i: call(d, o, *a) + i
            hits.clear()
            result = jax.jit(f, in_shardings=specs)(x, kernel, regions)
            rows.append([np.ravel(result).tolist(), any(hits)])
    print(json.dumps(rows))


@pytest.mark.skipif(native.cpu is None, reason="needs the CPU build")
def test_each_option_is_in_the_key(tmp_path):
    def in_new_process(*values, folder):
        settings = {
            "JAX_PLATFORMS": "cpu",
            "JAX_NUM_CPU_DEVICES": "2",
            "JAX_COMPILATION_CACHE_DIR": str(tmp_path / folder),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
            "JAX_REMOVE_CUSTOM_PARTITIONING_PTR_FROM_CACHE_KEY": "1",
        }
        command = [sys.executable, "-c", f"import {__name__} as m; m.run_all({values})"]
        root = pathlib.Path(__file__).parents[2]
        printed = subprocess.check_output(command, env=os.environ | settings, cwd=root)
        return json.loads(printed)

    first = in_new_process(0, folder="shared")
    second = in_new_process(1, 0, folder="shared")
    alone = in_new_process(1, folder="empty")
    for i, pair in enumerate(PAIRS):
        assert second[2 * i] == alone[i] and not alone[i][1], pair
        assert second[2 * i + 1] == [first[i][0], True], pair
        changes_result = pair[1] not in ("precision", "implementation")
        assert (first[i][0] != alone[i][0]) == changes_result, pair
