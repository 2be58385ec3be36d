"""Labels of every integer type compare by value."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_rrconv as rr
from tests.support.cases import GEOMETRY, TYPICAL, on_all_paths
from tests.support.paths import run_on

TYPES = ("bool", "int8", "uint8", "int16", "int32", "uint32", "int64", "uint64")


def extremes(dtype):
    if dtype == "bool":
        return np.array([False, True])
    info = np.iinfo(dtype)
    values = {info.min, -1, 0, 1, 255, 2**32 - 1, 2**32, 2**32 + 1, info.max}
    return np.array(sorted(v for v in values if info.min <= v <= info.max), dtype)


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("place", [np.asarray, jnp.asarray], ids=["host", "device"])
def test_every_pair_of_types_compares_by_value(place, x64):
    types = TYPES if x64 or place is np.asarray else TYPES[:-2]
    for in_type, out_type in itertools.product(types, repeat=2):
        pairs = list(itertools.product(extremes(in_type).tolist(), extremes(out_type).tolist()))
        ins, outs = zip(*(pairs * 16)[:64], strict=True)
        x, kernel = np.ones((64, 1), np.float32), np.ones((1, 1, 1), np.float32)
        for pad in (None, -1, max(outs)):
            with jax.enable_x64(x64):
                labels = place(np.array(ins, in_type)), place(np.array(outs, out_type))
                y = rr.region_conv(x, kernel, *labels, pad_label=pad, bias=x[0])
            wanted = [0 if b == pad else 1 + (a == b) for a, b in zip(ins, outs, strict=True)]
            assert y.ravel().tolist() == wanted, (in_type, out_type, pad)


@pytest.mark.parametrize(
    ("path", "case"),
    on_all_paths(
        {name: c.without("stencil", "tiny", "small", "toeplitz") for name, c in TYPICAL.items()}
    ),
)
def test_traced_labels_that_differ_only_above_bit_32(path, case):
    x, kernel, dy, regions = case.operands(integers=True)
    case = case.but(pad_label=1 << 40)
    with jax.enable_x64():
        results = run_on(path, case.step(path), x, kernel, dy, regions.astype(np.int64) << 40)
    expected = case.reference.products(x, kernel, dy, regions, pad_label=1)
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result, wanted)


@pytest.mark.parametrize("name", GEOMETRY)
def test_propagate_regions(name):
    case = GEOMETRY[name].but(labels="many")
    regions = case.regions().astype(np.int16)
    options = {"strides": case.strides, "padding": case.padding, "kernel_dilation": case.dilation}
    propagate = lambda regions: rr.propagate_regions(regions, case.window, **options)
    for result in (propagate(regions), jax.jit(propagate)(regions)):
        np.testing.assert_array_equal(result, case.reference.propagate(regions), strict=True)


def test_propagate_regions_does_not_narrow_numpy_labels():
    regions = np.arange(6) << 33
    np.testing.assert_array_equal(rr.propagate_regions(regions, 3, padding="VALID"), regions[1:-1])
