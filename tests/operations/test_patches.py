"""Windows that do not overlap, and those of first layers, as matrix products."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_rrconv as rr
from jax_rrconv._src.core import patches
from jax_rrconv._src.lowering import conv_offers
from tests.items.separate import check, conv, weights
from tests.support.paths import needs_cuda_build, prefer
from tests.support.tolerance import assert_trees_close

REWRITE = "each window as one pixel"


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    """Which alone has the rewrite for an input gradient through overlapping windows."""
    has_patches = lambda op, arrays, _: patches.has_patches(op, arrays, "cuda")
    monkeypatch.setattr(conv_offers, "has_patches", has_patches)


def integers(*shape):
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(np.float32)


def step(layer, x, kernel, **options):
    y, pull = jax.vjp(partial(layer, **options), x, kernel)
    return y, pull(y)


def are_pointwise(choices):
    windows = (choice.problem.split("window ")[1].split(",")[0] for choice in choices)
    return len(choices) > 0 and all(set(window) <= set("1x") for window in windows)


@pytest.mark.parametrize("kind", ["plain", "masked", "labels", "pad label"])
@pytest.mark.parametrize(
    ("shape", "window"), [((2, 23, 3), (5,)), ((3, 9, 14, 3), (4, 7)), ((1, 4, 7, 5, 8), (2, 3, 1))]
)
def test_values_and_gradients(monkeypatch, shape, window, kind):
    prefer(monkeypatch, REWRITE)
    x, kernel = integers(*shape), integers(*window, shape[-1], 6)
    options = {"strides": window, "padding": "VALID", "bias": integers(6), "activation": "relu"}
    mask = integers(shape[0], *np.floor_divide(shape[1:-1], window)) > 0
    labelled = partial(rr.region_conv, regions=integers(*shape[:-1]).astype(int) % 3)
    layer = {
        "plain": rr.grouped_conv,
        "masked": partial(rr.masked_conv, mask=mask),
        "labels": labelled,
        "pad label": partial(labelled, pad_label=0),
    }[kind]
    both = lambda **o: jax.vmap(partial(step, layer, **options, **o), (None, 0))
    kernels = np.stack([kernel, -kernel])
    assert are_pointwise(rr.explain(both(), x, kernels))
    assert_trees_close(*(jax.jit(f)(x, kernels) for f in (both(), both(implementation="xla"))))


@pytest.mark.by_value
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("pad_label", [None, 0])
@pytest.mark.parametrize(
    ("shape", "window", "options"),
    [
        ((2, 43, 1), (10,), {"strides": 5, "padding": "VALID"}),
        ((2, 21, 2), (7,), {"kernel_dilation": 2}),
        ((3, 9, 8, 3), (3, 2), {"strides": (2, 3), "padding": ((2, 0), (-1, 3))}),
    ],
)
def test_a_first_layer_may_overlap(monkeypatch, shape, window, options, pad_label, dtype):
    prefer(monkeypatch, REWRITE)
    x, kernel = integers(*shape).astype(dtype), integers(*window, shape[-1], 24).astype(dtype)
    regions = abs(integers(*shape[:-1]).astype(int)) // 2
    layer = partial(rr.region_conv, regions=regions, pad_label=pad_label, **options)
    both = lambda **o: jax.vmap(partial(step, layer, **o), (None, 0))
    kernels = np.stack([kernel, -kernel])
    assert are_pointwise(rr.explain(both(), x, kernels))
    # Sums of integers are exact, so a second rounding would show.
    ours, wanted = (jax.jit(f)(x, kernels) for f in (both(), both(implementation="xla")))
    jax.tree.map(np.testing.assert_array_equal, ours, wanted)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize(("pad_label", "padding"), [(None, "VALID"), (-1, "VALID"), (-1, 1)])
def test_a_skipped_tap_meets_no_value(monkeypatch, pad_label, padding, value):
    prefer(monkeypatch, REWRITE)
    # The windows are whole, mixed, mixed with padding, and padding.
    regions = np.array([[0, 0, 0, 0, 1, 1, 1, 1, -1, -1, -1, -1]])
    layer = partial(
        rr.region_conv, regions=regions, pad_label=pad_label, strides=3, padding=padding
    )

    def gradients(implementation, x, kernel, dy):
        y, pull = jax.vjp(partial(layer, implementation=implementation), x, kernel)
        return y, pull(dy)

    ours, wanted = (jax.jit(partial(gradients, name)) for name in (None, "xla"))
    arrays = [abs(integers(*shape)) + 1 for shape in [(1, 12, 2), (3, 2, 6), (1, 4, 6)]]
    assert are_pointwise(rr.explain(ours, *arrays))
    for array in arrays:
        rows = array.reshape(-1, array.shape[-1])
        for spoilt in [*range(len(rows)), slice(None)]:
            before, rows[spoilt, 0] = rows.copy(), value
            assert_trees_close(ours(*arrays), wanted(*arrays))
            rows[:] = before


@pytest.mark.parametrize("options", [{"padding": 1}, {"strides": 1}, {"kernel_dilation": 2}])
def test_other_windows_are_left_alone(monkeypatch, options):
    prefer(monkeypatch, REWRITE)
    layer = partial(rr.region_conv, **{"strides": 2, "padding": "VALID"} | options)
    assert not are_pointwise(rr.explain(layer, integers(1, 8, 3), integers(2, 3, 4)))


def test_packed_items_have_whole_windows(monkeypatch):
    prefer(monkeypatch, REWRITE)
    embed = lambda kernel, x: conv(x, kernel, 3, "VALID")
    packed = rr.pack([integers(7, 8, 4)], (1, 12, 12), align=3)
    assert are_pointwise(rr.explain(rr.per_item(embed), weights(3, 3, 4, 5), packed))
    check(embed, weights(3, 3, 4, 5), [(7, 8), (3, 10), (11, 6)])


@needs_cuda_build
def test_the_drop_in_takes_a_patch_embedding():
    x, kernel = (
        jax.ShapeDtypeStruct(s, jnp.bfloat16) for s in [(8, 448, 448, 3), (14, 14, 3, 768)]
    )
    options = {"window_strides": (14, 14), "padding": "VALID"}
    layer = partial(rr.conv_general_dilated, **options, dimension_numbers=("NHWC", "HWIO", "NHWC"))
    assert are_pointwise(rr.explain(layer, x, kernel, gpu="H100"))


@needs_cuda_build
def test_a_labelled_patch_embedding_is_a_matrix_product():
    x, kernel = (
        jax.ShapeDtypeStruct(s, jnp.bfloat16) for s in [(8, 512, 512, 3), (16, 16, 3, 768)]
    )
    layer = partial(step, rr.region_conv, pad_label=-1, strides=16, padding="VALID")
    call = lambda x, kernel, regions: layer(x, kernel, regions=regions)
    assert are_pointwise(rr.explain(call, x, kernel, np.zeros(x.shape[:-1], int), gpu="H100"))


@needs_cuda_build
def test_a_training_step_pays_once_for_its_patches():
    x, kernel = (jax.ShapeDtypeStruct(s, jnp.bfloat16) for s in [(24, 512, 512, 3), (4, 4, 3, 96)])
    layer = partial(rr.region_conv, pad_label=-1, strides=4, padding="VALID")
    loss = lambda x, kernel, regions: layer(x, kernel, regions).sum()
    operands = x, kernel, np.zeros(x.shape[:-1], int)
    assert not are_pointwise(rr.explain(loss, *operands, gpu="H100"))
    assert are_pointwise(rr.explain(jax.value_and_grad(loss, 1), *operands, gpu="H100"))


@pytest.mark.parametrize("in_axes", [(None, 0, 0), (0, None, 0), (0, 0, None), (None, None, 0)])
def test_matrix_products_sum_in_float32_under_vmap(in_axes):
    shapes = (2, 900, 16), (1, 16, 24), (2, 900, 24)
    arrays = [
        9 * integers(*(2,) * (axis is not None), *shape)
        for axis, shape in zip(in_axes, shapes, strict=True)
    ]

    def gradients(x, kernel, dy):
        y, pull = jax.vjp(partial(rr.grouped_conv, implementation="xla"), x, kernel)
        return y, *pull(dy)

    run = jax.jit(jax.vmap(gradients, in_axes))
    for ours, exact in zip(
        run(*(a.astype(jnp.bfloat16) for a in arrays)), run(*arrays), strict=True
    ):
        np.testing.assert_array_equal(ours, exact.astype(jnp.bfloat16))
