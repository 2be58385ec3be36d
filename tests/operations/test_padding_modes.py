"""padding_mode, against an input that NumPy padded."""

import itertools
import re

import jax
import numpy as np
import pytest

import jax_rrconv as rr
from jax_rrconv._src.core.padding import gather_copies
from tests.support.cases import TYPICAL, Case, on_all_paths
from tests.support.paths import cuda_text, needs_cuda_build, on_path, run_on
from tests.support.tolerance import assert_trees_close

MODES = ("zeros", "wrap", "reflect", "symmetric", "edge")


def sources(size, amounts, mode):
    """For each padded position the input that it holds, or -1."""
    widths, options = np.maximum(amounts, 0), {"constant_values": -1} if mode == "zeros" else {}
    padded = np.pad(np.arange(size), widths, "constant" if mode == "zeros" else mode, **options)
    return padded[widths[0] - amounts[0] : len(padded) - (widths[1] - amounts[1])]


def pad(array, padding, modes, fill):
    for axis, (amounts, mode) in enumerate(zip(padding, modes, strict=True), 1):
        extended = np.insert(array, array.shape[axis], fill, axis)
        array = np.take(extended, sources(array.shape[axis], amounts, mode), axis)
    return array


@pytest.mark.parametrize("modes", list(itertools.pairwise((*MODES, "zeros"))), ids="-".join)
@pytest.mark.parametrize(("path", "case"), on_all_paths(TYPICAL))
def test_values_labels_and_gradients(path, case, modes):
    rank = len(case.window)
    check_modes(path, case.but(padding=((2, 7), (-1, 3))[-rank:]), modes[-rank:])


# The padding is shorter than each axis and keeps its size, so these families write no copies.
_IN_PLACE = {
    "3x3": Case((2, 37, 9, 3), (3, 3), "stencil pixel", padding=((1, 1), (0, 2))),
    "quads": Case((1, 21, 40, 1), (6, 9), "stencil pixel", padding=((4, 1), (3, 5))),
    "strided": Case((1, 12, 36, 2), (5, 4), "pixel", strides=(2, 3), padding=((1, 2), (1, 0))),
    "inner-tiles": Case((1, 3, 50, 104, 3), (3, 3, 5), "stencil", padding=((1, 1), (1, 1), (2, 2))),
    "1d": Case((2, 700, 1), (31,), "pixel", padding=((30, 0),)),
    "3d": Case((1, 4, 5, 6, 2), (3, 3, 3), "stencil pixel", padding=((1, 1),) * 3),
}


@pytest.mark.parametrize("modes", [("wrap", "wrap"), *itertools.pairwise(MODES)], ids="-".join)
@pytest.mark.parametrize(
    ("path", "case"),
    [
        on_path(path, case, name=name)
        for name, case in _IN_PLACE.items()
        for path in case.tuned.split()
    ],
)
def test_copies_that_are_read_in_place(path, case, modes):
    check_modes(path, case, (modes * 2)[-len(case.window) :])


@needs_cuda_build
@pytest.mark.parametrize("mode", MODES[1:])
@pytest.mark.parametrize("window", [3, 7])
def test_a_gpu_makes_no_copy_of_a_photograph(window, mode):
    case = Case((32, 256, 256, 3), (window, window))
    types = [
        jax.ShapeDtypeStruct(s, "float32") for s in (case.shape, case.kernel_shape, case.shape)
    ]
    step = case.step(None, padding_mode=mode)
    text = cuda_text(step, *types, jax.ShapeDtypeStruct(case.shape[:-1], "int32"))
    calls = re.findall(r'jax_rrconv_conv.*direction = "(\w+)"(.*)', text)
    padded = [direction for direction, rest in calls if f"x{255 + window}x" in rest]
    assert len(calls) > 1 and padded == ([] if mode == "wrap" else ["input_grad"])


def check_modes(path, case, modes):
    padding = case.padding
    x, kernel, dy, regions = case.operands(integers=True)
    padded = pad(x, padding, modes, 0)
    y, spread, dkernel = case.but(shape=padded.shape, padding="VALID").reference.products(
        padded, kernel, dy, pad(regions, padding, modes, -1), case.reference.propagate(regions)
    )
    dx = np.zeros(x.size + 1)
    np.add.at(dx, pad(np.arange(x.size).reshape(x.shape), padding, modes, -1), spread)
    results = run_on(path, case.step(path, padding_mode=modes), x, kernel, dy, regions)
    jax.tree.map(np.testing.assert_array_equal, results, (y, dx[:-1].reshape(x.shape), dkernel))


@pytest.mark.parametrize("mode", MODES[1:])
def test_every_function_takes_it(mode):
    x, kernel, _, regions = TYPICAL["3x3"].but(groups=1).operands(integers=True)
    padding, mask = ((1, 1), (1, 1)), regions == 0
    scales = dict.fromkeys(("x_scale", "kernel_scale", "out_scale"), 1)

    @jax.jit(static_argnames=("padding", "padding_mode"))
    def results(x, valid, **options):
        return [
            rr.grouped_conv(x, kernel, **options),
            rr.region_conv(x, kernel, valid, mask, normalize="count", **options),
            rr.masked_conv(x, kernel, mask, **options),
            rr.partial_conv(x, kernel, valid, **options),
            rr.conv_pool(x, kernel, pool_window=2, **options),
            rr.quantized_conv(x.astype("int8"), kernel.astype("int8"), **scales, **options),
            rr.propagate_mask(valid, (3, 3), **options),
        ]

    padded = (pad(a, padding, [mode] * 2, 0) for a in (x, mask))
    assert_trees_close(results(x, mask, padding_mode=mode), results(*padded, padding="VALID"))


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("mode", MODES[1:])
def test_a_window_of_many_periods_makes_a_short_program(mode, size):
    x, kernel = np.float32([1, 2, 4][:size]), np.arange(1001, dtype=np.float32) % 7
    conv = jax.jit(lambda x: rr.grouped_conv(x[:, None], kernel[:, None, None], padding_mode=mode))
    assert jax.jit(jax.grad(lambda x: conv(x).sum())).lower(x).as_text().count("\n") < 200
    np.testing.assert_array_equal(conv(x)[:, 0], np.correlate(np.pad(x, 500, mode), kernel))


@pytest.mark.parametrize("mode", MODES[1:])
def test_a_gathered_copy_is_what_numpy_pads(mode):
    for size, pair in itertools.product([1, 2, 5], [(0, 3), (4, 1), (11, 9)]):
        x = np.arange(2 * size).reshape(2, size)
        np.testing.assert_array_equal(
            gather_copies(x, 1, pair, mode), np.pad(x, [(0, 0), pair], mode)
        )
