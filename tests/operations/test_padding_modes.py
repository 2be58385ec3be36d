"""padding_mode, against an input that NumPy padded."""

import itertools

import jax
import numpy as np
import pytest

import jax_rrconv as rr
from tests.support.cases import TYPICAL, on_all_paths
from tests.support.paths import run_on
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
    padding, modes = ((2, 7), (-1, 3))[-rank:], modes[-rank:]
    case = case.but(padding=padding)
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
