"""masked_conv and propagate_mask."""

from functools import partial

import jax
import numpy as np
import pytest
from jax.test_util import check_grads

import jax_rrconv as rr
from tests.support.cases import GEOMETRY, TYPICAL, Case, grouped, in_types, on_all_paths, wide
from tests.support.checks import check_vmap_against_a_loop, value_and_gradients
from tests.support.paths import compile_on, on_path
from tests.support.reference import Reference
from tests.support.tolerance import assert_same_bits

CASES = {
    "depthwise-3x3": Case((2, 20, 35, 8), (3, 3), "tiny small strip"),
    "depthwise-7x7": Case((2, 35, 36, 8), (7, 7), "pixel diagonal banded strip"),
    "depthwise-1d": Case((2, 300, 8), (4,), "sequence strip", padding="CAUSAL"),
    "grouped-3d": GEOMETRY["grouped-3d"],
    "strided": wide((2, 19, 34, 16), (3, 5), 2, strides=2, dilation=(2, 1), padding="VALID"),
    "dense-136": wide((3, 30, 37, 136), (3, 3), 1, only_tuned=True),
    "dense-3d": wide((1, 9, 10, 35, 64), (3, 4, 3), 1, only_tuned=True),
    "circular": grouped((2, 5, 6, 4), (3, 3), 1, padding="CIRCULAR"),
} | in_types(
    {
        "dense": wide((2, 33, 36, 32), (3, 3), 1, 40, only_tuned=True),
        "depthwise-5x5": Case((2, 35, 36, 8), (5, 5), "diagonal", only_tuned=True),
        "depthwise-3d": Case((1, 5, 40, 19, 8), (3, 3, 3), "diagonal", only_tuned=True),
    },
    "float32",
    "bfloat16",
    "float16",
)


def masks(case):
    """Scattered densely and thinly, in blocks, one output, empty and full."""
    shape = case.out_shape[:-1]
    blocks = np.indices(shape)[1:] // 16
    yield case.rng(20).random(shape) < 0.3
    yield case.rng(21).random(shape) < 0.03
    yield (blocks.sum(0) + np.indices(shape)[0]) % 3 == 0
    yield np.arange(np.prod(shape)).reshape(shape) == np.prod(shape) - 1
    yield np.zeros(shape, bool)
    yield np.ones(shape, bool)


def masked_step(path, case, x, kernel, bias, dy, mask):
    options = case.options(path) | ({"precision": "default"} if path == "wide" else {})
    conv = lambda x, kernel, bias: rr.masked_conv(x, kernel, mask, bias=bias, **options)
    y, pull = jax.vjp(conv, x, kernel, bias)
    return (y, *pull(dy))


_TF32 = [on_path("wide", CASES[name], name=f"{name}-tf32") for name in ("strided", "dense-136")]


@pytest.mark.parametrize(("path", "case"), on_all_paths(CASES) + _TF32)
@pytest.mark.by_value
def test_one_program_is_exact_for_every_mask(path, case):
    x, kernel, dy, _ = case.operands(integers=True)
    bias = case.values(case.out_shape[-1:], 8, integers=True)
    step = compile_on(
        path, partial(masked_step, path, case), x, kernel, bias, dy, next(masks(case))
    )
    for mask in masks(case):
        kept = mask[..., None] * np.float64(dy)
        y, dx, dkernel = case.reference.products(x, kernel, kept)
        wanted = mask[..., None] * (y + bias), dx, dkernel, kept.reshape(-1, len(bias)).sum(0)
        hidden = np.where(mask[..., None], dy, np.array(np.nan, dy.dtype))
        for result, sums in zip(step(x, kernel, bias, hidden, mask), wanted, strict=True):
            np.testing.assert_array_equal(result, sums.astype(case.dtype), strict=True)


@pytest.mark.parametrize("path", [on_path("gemm"), on_path("wide")])
def test_a_small_call_is_right_without_its_list_of_busy_tiles(path):
    """A forced family always makes that list, and one with a question mark runs as if chosen."""
    case = CASES["dense-float16"]
    x, kernel, dy, _ = case.operands(integers=True)
    operands = x, kernel, case.values(case.out_shape[-1:], 8, integers=True), dy
    listed, whole = (jax.jit(partial(masked_step, name, case)) for name in (path, f"{path}?"))
    for mask in masks(case):
        jax.tree.map(np.testing.assert_array_equal, whole(*operands, mask), listed(*operands, mask))


@pytest.mark.parametrize("activation", ["relu", "sigmoid"])
@pytest.mark.parametrize(
    ("path", "case"), on_all_paths({name: TYPICAL[name] for name in ("grouped", "groups-of-8")})
)
def test_what_only_masked_outputs_read_reaches_nothing(path, case, activation):
    x, kernel, residual, _ = case.operands()
    mask = case.rng(20).random(case.out_shape[:-1]) < 0.3
    wanted = np.broadcast_to(mask[..., None], case.out_shape)
    read = case.reference.products(x, np.ones_like(kernel), np.float32(wanted))[1] != 0
    assert not read.all()

    conv = lambda a: rr.masked_conv(**a, mask=mask, activation=activation, **case.options(path))
    clean = {"x": x, "kernel": kernel, "residual": residual}
    step = compile_on(path, partial(value_and_gradients, conv), clean)
    poisoned = {"x": np.where(read, x, np.nan), "residual": np.where(wanted, residual, np.nan)}
    jax.tree.map(assert_same_bits, step(clean | poisoned), step(clean))
    assert not np.asarray(step(clean)[0])[~wanted].any()


@pytest.mark.parametrize(("path", "case"), on_all_paths({"1d": grouped((2, 6, 4), (2,), 2)}))
def test_vmap_and_second_derivatives(path, case):
    def example(salt):
        x, kernel, _, _ = case.operands(salt=salt)
        mask = case.rng(20 + salt).integers(2, size=case.out_shape[1:-1], dtype=np.int8)
        return {"x": x, "kernel": kernel / 2, "mask": mask}

    conv = lambda a: rr.masked_conv(**a, activation="silu", **case.options(path))
    examples = [example(0), example(1)]
    mapped = [("mask",), ("x", "mask"), ("kernel",)]
    check_vmap_against_a_loop(path, partial(value_and_gradients, conv), examples, mapped)
    f = jax.jit(lambda x, kernel: conv(examples[0] | {"x": x, "kernel": kernel}))
    values = examples[0]["x"], examples[0]["kernel"]
    check_grads(f, values, order=2, modes=("fwd", "rev"), eps=4e-3, atol=2e-2, rtol=1e-2)


@pytest.mark.parametrize(
    "mask",
    [[True, False, True], [-1, 0, 2], np.array([1 << 40, 0, 1]), np.array([255, 0, 1], np.uint8)],
    ids=["bools", "integers", "high-bits", "uint8"],
)
def test_any_nonzero_entry_selects(mask):
    y = rr.masked_conv([[1.0], [2.0], [3.0]], [[[1.0]]] * 3, mask, bias=[10.0])
    assert y[:, 0].tolist() == [13, 0, 15]
    assert rr.propagate_mask(mask, 1).tolist() == [1, 0, 1]


@pytest.mark.parametrize(
    ("window", "options", "dtype"),
    [
        ((3, 3), {}, bool),
        ((2, 5), {"strides": (2, 3), "kernel_dilation": (3, 1), "padding": "VALID"}, np.int8),
        ((3, 2), {"padding": ((-2, 4), (3, -1))}, np.uint16),
        ((4, 3), {"padding": "CIRCULAR"}, np.int32),
        ((3, 4), {"padding": "REFLECT", "strides": 2}, bool),
        ((4,), {"padding": "CAUSAL"}, bool),
        ((2, 2, 3), {"padding": "SAME_LOWER"}, bool),
        ((3, 20), {"padding": "VALID"}, bool),
    ],
)
def test_propagate_mask(window, options, dtype):
    shape = (2, *(5, 9, 12)[-len(window) :])
    mask = ((np.random.default_rng(0).random(shape) < 0.15) * 7).astype(dtype)
    reference = Reference(shape[1:], window, **options)
    counts = reference.products(mask[..., None], np.ones((*window, 1, 1)))[0][..., 0]
    reached = jax.jit(lambda mask: rr.propagate_mask(mask, window, **options))(mask)
    np.testing.assert_array_equal(reached, (counts != 0).astype(dtype), strict=True)


@pytest.mark.parametrize("propagate", [rr.propagate_mask, rr.propagate_regions])
def test_a_trailing_channel_axis_gets_a_warning(propagate):
    for shape, window in [((2, 5, 6, 1), (3, 3)), ((5, 6, 1), (3, 3)), ((2, 5, 1), 3)]:
        with pytest.warns(UserWarning, match=r"axis of channels, pass \w+\[\.\.\., 0\]") as caught:
            propagate(np.ones(shape, bool), window)
        assert caught[0].filename == __file__
    one_token = np.ones((2, 1), bool)
    assert propagate(one_token, 4, padding="CAUSAL").shape == (2, 1)


def test_an_int_window_spreads_a_mask_along_its_last_axis_alone():
    mask = np.arange(25).reshape(5, 5) == 12
    assert np.argwhere(rr.propagate_mask(mask, 3)).tolist() == [[2, 1], [2, 2], [2, 3]]
    assert rr.propagate_mask(mask, (3, 3)).sum() == 9
