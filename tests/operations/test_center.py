"""``boundary="center"``, against a loop over the taps."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_rrconv as rr
from tests.support.paths import needs_cpu

RNG = np.random.default_rng(0)
REGIONS = RNG.integers(0, 3, (2, 4, 3), "int32").repeat(2, 1).repeat(3, 2)
center = partial(rr.region_conv, boundary="center")


def integers(*shape):
    return RNG.integers(-3, 4, shape).astype("float32")


def by_taps(x, kernel, regions, dilation=1, mode="constant"):
    """For a 3x3 window, with the pad label 0."""
    pad = partial(jnp.pad, pad_width=[(0, 0), (dilation,) * 2, (dilation,) * 2, (0, 0)], mode=mode)
    labels, groups, y = regions[..., None], x.shape[-1] // kernel.shape[2], 0
    for i, j in np.ndindex(3, 3):
        tap = lambda a, i=i * dilation, j=j * dilation: pad(a)[:, i : i + 8, j : j + 9]
        values = jnp.where(tap(labels) == labels, tap(x), x).reshape(2, 8, 9, groups, -1)
        y += jnp.einsum(
            "...gi,igo->...go", values, kernel[i, j].reshape(values.shape[-1], groups, -1)
        )
    return jnp.where(labels != 0, y.reshape(2, 8, 9, -1), 0)


def step(conv, x, kernel):
    y, pull = jax.vjp(conv, x, kernel)
    return y, *pull((jnp.arange(y.size) % 5).reshape(y.shape).astype(y.dtype))


@pytest.mark.parametrize(("dilation", "mode"), [(1, "zeros"), (2, "wrap")])
@pytest.mark.parametrize(("ins", "groups", "outs"), [(1, 3, 1), (1, 1, 2), (2, 2, 3), (3, 2, 10)])
def test_values_and_gradients_with_nan_in_the_padding(ins, groups, outs, dilation, mode):
    x, kernel = integers(2, 8, 9, ins * groups), integers(3, 3, ins, groups * outs)
    options = {"kernel_dilation": dilation, "padding_mode": mode, "feature_group_count": groups}
    ours = partial(center, regions=REGIONS, pad_label=0, **options)
    wanted = partial(
        by_taps, regions=REGIONS, dilation=dilation, mode=mode.replace("zeros", "constant")
    )
    spoiled = np.where(REGIONS[..., None] == 0, np.float32("nan"), x)
    results = jax.jit(partial(step, ours))(spoiled, kernel)
    jax.tree.map(np.testing.assert_array_equal, results, jax.jit(partial(step, wanted))(x, kernel))


def test_without_labels_channels_first_and_with_an_epilogue():
    x, kernel, bias = integers(2, 8, 9, 3), integers(3, 3, 1, 3), integers(3)
    first, layout = np.moveaxis(x, -1, 1), ("NCHW", "HWIO", "NCHW")
    options = {"bias": bias, "residual": first, "activation": "relu", "dimension_numbers": layout}
    y = center(first, kernel, feature_group_count=3, **options)
    wanted = np.maximum(np.asarray(by_taps(x, kernel, np.ones_like(REGIONS))) + bias + x, 0)
    np.testing.assert_array_equal(np.moveaxis(y, 1, -1), wanted)


def test_half_types_round_once():
    x, kernel = jnp.array([[255.0], [254.0]], "bfloat16"), jnp.array([-3.0, 1, 2], "bfloat16")
    y = center(x, kernel[:, None, None])
    assert y.dtype == x.dtype and y.ravel().tolist() == [-2, -3]


@needs_cpu
def test_shards_of_space():
    x, kernel = integers(2, 8, 9, 1), integers(3, 3, 1, 1)
    mesh, rows = jax.make_mesh((2,), ("i",)), jax.P(None, "i")
    conv = lambda x, regions, **options: center(x, kernel, regions, pad_label=0, **options)
    wanted = by_taps(x, kernel, REGIONS)
    with jax.set_mesh(mesh):
        placed = jax.device_put((x, REGIONS), rows)
        by_hand = jax.shard_map(partial(conv, spatial_axis_names=("i", None)), out_specs=rows)
        for run in conv, by_hand:
            np.testing.assert_array_equal(jax.jit(run)(*placed), wanted)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"boundary": "edge"}, "boundary='edge' must be"),
        ({"strides": 2}, "grid of the inputs"),
        ({"padding": "VALID"}, "grid of the inputs"),
        ({"normalize": "count"}, "takes no normalize"),
    ],
)
def test_errors(options, message):
    with pytest.raises(ValueError, match=message):
        center(np.ones((6, 1), "float32"), np.ones((3, 1, 1), "float32"), **options)
