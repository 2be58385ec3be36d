"""partial_conv."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_rrconv as rr
from tests.support.cases import Case, grouped, on_all_paths, wide
from tests.support.paths import compile_on
from tests.support.reference import ACTIVATIONS, slope
from tests.support.tolerance import assert_same_bits, assert_trees_close

CASES = {
    "depthwise": Case((2, 7, 8, 4), (3, 3), "pixel tiny small strip"),
    "5x5": Case((2, 7, 9, 8), (5, 5), "diagonal", dtype="bfloat16", only_tuned=True),
    "1d": Case((2, 20, 4), (4,), "sequence strip", padding="CAUSAL"),
    "grouped": grouped((2, 7, 9, 6), (2, 3), 3, 9, strides=(1, 2), dilation=(2, 1)),
    "cropped-3d": grouped((2, 4, 5, 6, 2), (2, 2, 2), 1, 3, padding=((-1, 2), (0, 0), (3, -1))),
    "circular": grouped((2, 6, 7, 3), (3, 3), 1, 4, padding="CIRCULAR"),
    "bfloat16": wide((2, 7, 8, 8), (3, 3), 1, dtype="bfloat16"),
}
# The part of a mask by channel that is passed, in each of the ways that it may be.
MASKS = {
    "pixels": np.s_[..., 0],
    "shared-pixels": np.s_[0, ..., 0],
    "one-channel": np.s_[..., :1],
    "channels": np.s_[...],
    "shared-channels": np.s_[:1],
}


@pytest.mark.parametrize("kind", MASKS)
@pytest.mark.parametrize(("path", "case"), on_all_paths(CASES))
def test_values_gradients_and_the_new_mask(path, case, kind):
    x, kernel, dy, _ = case.operands()
    bias, residual = case.values(case.out_shape[-1:], 8), case.values(case.out_shape, 9)
    full = case.rng(20).random(case.shape) < 0.4
    full[:, : min(5, case.shape[1] - 1)] = False
    mask = full[MASKS[kind]]
    valid = np.broadcast_to(mask if mask.ndim == x.ndim else mask[..., None], x.shape)

    products = case.reference.products
    counts = products(valid * 1.0, np.ones(kernel.shape))[0]
    kept, scale = counts > 0, kernel[..., 0].size / np.maximum(counts, 1)
    z = products(valid * x, kernel)[0] * scale + np.float64(bias) + np.float64(residual)
    dz = kept * np.float64(dy) * slope("silu", z)
    _, dx, dkernel = products(valid * x, kernel, dz * scale)
    wanted = (
        kept * ACTIVATIONS["silu"](z),
        valid * dx,
        dkernel,
        dz.reshape(-1, len(bias)).sum(0),
        dz,
    )
    assert kept.any() and not kept.all()

    def step(x, residual, dy):
        def conv(x, kernel, bias, residual):
            options = {"bias": bias, "residual": residual, "activation": "silu"}
            return rr.partial_conv(x, kernel, mask, **options, **case.options(path))

        y, pull, new_mask = jax.vjp(conv, x, kernel, bias, residual, has_aux=True)
        return (y, *pull(dy)), new_mask

    step = compile_on(path, step, x, residual, dy, helpers=True)  # valid slots are counted apart
    results, new_mask = step(x, residual, dy)
    assert {result.dtype for result in results} == {x.dtype}
    assert_trees_close(results, wanted)
    np.testing.assert_array_equal(new_mask, kept.any(-1), strict=True)
    assert not np.float32(results[0])[~kept].any()

    hide = lambda a, seen: np.where(seen, a, np.array(np.nan, a.dtype))
    spoiled, _ = step(hide(x, valid), hide(residual, kept), hide(dy, kept))
    jax.tree.map(assert_same_bits, spoiled, results)


@pytest.mark.parametrize("by_channel", [False, True])
def test_other_layouts(by_channel):
    case = CASES["grouped"]
    x, kernel, _, _ = case.operands(integers=True)
    mask = (case.rng(20).random(x.shape) < 0.2)[... if by_channel else np.s_[..., 0]]
    y, new_mask = rr.partial_conv(x, kernel, mask, **case.options(None))
    moved = rr.partial_conv(
        x.transpose(0, 3, 1, 2),
        kernel,
        mask.transpose(0, 3, 1, 2) if by_channel else mask,
        dimension_numbers=("NCHW", "HWIO", "CWNH"),
        **case.options(None),
    )
    assert_trees_close(moved, (y.transpose(3, 2, 0, 1), new_mask.transpose(0, 2, 1)))


def test_lists_without_a_batch():
    y, mask = rr.partial_conv(
        [[1.0], [5], [5], [5], [2]], [[[1.0]]] * 3, [7, 0, 0, 0, -1], bias=[10]
    )
    assert y[:, 0].tolist() == [13, 13, 0, 16, 16] and mask.tolist() == [1, 1, 0, 1, 1]


@pytest.mark.parametrize("shape", [(0, 5, 2), (2, 2, 2)])
def test_nothing_to_do(shape):
    conv = partial(rr.partial_conv, padding="VALID")
    y, mask = conv(jnp.ones(shape), jnp.ones((3, 2, 4)), jnp.ones(shape, bool))
    assert y.shape == (*mask.shape, 4) == (shape[0], max(shape[1] - 2, 0), 4)
