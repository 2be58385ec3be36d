"""Every path against the float64 reference."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support.cases import GEOMETRY, GROUPED, TYPICAL, Case, in_types, on_all_paths
from tests.support.paths import compile_on, needs_gpu, needs_hopper, on_path, run_on
from tests.support.reference import ACTIVATIONS, slope
from tests.support.tolerance import assert_close


def check_step(path, case, precision=None):
    x, kernel, dy, regions = operands = case.operands()
    results = run_on(path, case.step(path, precision=precision), *operands)
    labels = {"regions": regions, "pad_label": case.pad_label}
    expected = case.reference.products(x, kernel, dy, **labels)
    magnitudes = case.reference.products(abs(x), abs(kernel), abs(dy), **labels)
    terms = (kernel[..., 0].size, kernel.size // x.shape[-1], dy[..., 0].size)
    # The gradient of a padding that copies adds up the rounded gradients of the copies.
    roundings = (1, 5 if case.padding in ("CIRCULAR", "REFLECT") else 1, 1)
    for checked in zip(results, expected, magnitudes, terms, roundings, strict=True):
        assert checked[0].dtype == case.dtype
        assert_close(*checked, tf32=precision == "default")


@pytest.mark.parametrize(("path", "case"), on_all_paths(GEOMETRY, every_set=True))
@pytest.mark.by_value
def test_small_integers_are_exact(path, case):
    x, kernel, dy, regions = operands = case.operands(integers=True)
    expected = case.reference.products(x, kernel, dy, regions, pad_label=case.pad_label)
    expected = [sums.astype(case.dtype) for sums in expected]
    for result, wanted in zip(run_on(path, case.step(path), *operands), expected, strict=True):
        np.testing.assert_array_equal(result, wanted)

    # Alone, each gradient has a kernel of its own.
    for i in (1, 2):
        only = run_on(path, lambda *args, i=i: case.step(path)(*args)[i], *operands)
        np.testing.assert_array_equal(only, expected[i])


_STRIDED = Case((2, 19, 37, 40), (5, 5), strides=2, dtype="float16")
STRIDED_5X5 = {
    "noise": _STRIDED,
    "no-labels": _STRIDED.but(labels=None, padding="VALID", dtype="bfloat16"),
    "bands": _STRIDED.but(shape=(1, 150, 70, 8), labels="cells", pad_label=2),
    "cropped": _STRIDED.but(padding=((-3, 8), (7, -2)), labels="extremes"),
}
# No one family has all three results of those.
each_strided_result = pytest.mark.parametrize(
    ("path", "index"), [on_path(p, i) for i, p in enumerate(["diagonal", "small", "diagonal"])]
)


def one_result(path, case, index):
    """A function of x, kernel, dy and regions that runs the kernel for y, dx or dkernel alone."""

    def result(x, kernel, dy, regions):
        conv = partial(case.conv, path, regions=regions)
        linear, value = (partial(conv, x), kernel) if index == 2 else (lambda x: conv(x, kernel), x)
        return jax.linear_transpose(linear, value)(dy)[0] if index else linear(value)

    return result


@each_strided_result
@pytest.mark.parametrize("case", STRIDED_5X5.values(), ids=STRIDED_5X5)
def test_5x5_at_stride_2(case, path, index):
    x, kernel, dy, regions = operands = case.operands(integers=True)
    x[0, 7, 9, 1], dy[-1, 2, 3, 0] = np.nan, np.inf
    with np.errstate(invalid="ignore"):
        wanted = case.reference.products(x, kernel, dy, regions, pad_label=case.pad_label)[index]
    result = run_on(path, one_result(path, case, index), *operands)
    np.testing.assert_array_equal(np.float32(result), np.float32(wanted.astype(case.dtype)))


_HALF = {name: case for name, case in GEOMETRY.items() if case.tuned}


@pytest.mark.parametrize(
    ("path", "case"),
    on_all_paths(in_types(TYPICAL, "float32", "bfloat16", "float16"), every_set=True)
    + [
        on_path(path, case, name=name)
        for name, case in in_types(_HALF, "bfloat16", "float16").items()
        for path in case.tuned.split()
    ],
)
@pytest.mark.by_value
def test_random_values(path, case):
    check_step(path, case)


@needs_gpu
@pytest.mark.parametrize("precision", ["default", "highest"])
@pytest.mark.parametrize("name", GROUPED)
def test_float32_products_follow_the_precision(name, precision):
    check_step("gemm", GROUPED[name].but(dtype="float32"), precision)


def tf32_step(case, x, kernel, bias, residual, dy):
    options = {"bias": bias, "residual": residual, "activation": "relu", "precision": "default"}
    y, pull = jax.vjp(lambda *v: case.conv("wide", *v, case.regions(), **options), x, kernel)
    return y, *pull(dy)


WIDE_IN_TF32 = {name: case for name, case in GROUPED.items() if "wide" in case.tuned}


@needs_hopper
@pytest.mark.parametrize("case", WIDE_IN_TF32.values(), ids=WIDE_IN_TF32)
@pytest.mark.by_value
def test_wide_groups_in_tf32(case):
    bias, residual = (
        case.values(s, 8, integers=True) for s in (case.out_shape[-1], case.out_shape)
    )
    x, kernel, dy, regions = case.operands(integers=True)
    step = compile_on("wide", partial(tf32_step, case), x, kernel, bias, residual, dy)
    products = partial(case.reference.products, regions=regions, pad_label=case.pad_label)
    live = regions is None or (case.reference.propagate(regions) != case.pad_label)[..., None]
    y = np.maximum(products(x, kernel)[0] + bias + residual, 0) * live
    wanted = y, *products(x, kernel, dy * (y > 0))[1:]
    jax.tree.map(np.testing.assert_array_equal, step(x, kernel, bias, residual, dy), wanted)

    # Operands are rounded to the nearest TF32, and not cut off.
    nearly = np.float32(1 - 2**-13)
    rounded = step(x * nearly, kernel * nearly, bias, residual, dy * nearly)
    jax.tree.map(np.testing.assert_array_equal, rounded, wanted)


@needs_hopper
@pytest.mark.parametrize("name", ["dense-72", "dense-64-small-images", "dense-3d-off-centre"])
def test_random_values_of_wide_groups_in_tf32(name):
    check_step("wide", GROUPED[name], "default")


@pytest.mark.parametrize(("path", "case"), on_all_paths({"grouped": TYPICAL["grouped"]}))
def test_64_bit_labels(path, case):
    x, kernel, dy, regions = case.operands(integers=True)
    wanted = case.reference.products(x, kernel, dy, regions, pad_label=1)
    with jax.enable_x64():
        step = case.but(pad_label=1 << 40).step(path)
        results = run_on(path, step, x, kernel, dy, regions.astype(np.int64) << 40)
    for result, sums in zip(results, wanted, strict=True):
        np.testing.assert_array_equal(result, sums)


_FLOAT64 = {k: c.but(tuned="pixel" * ("pixel" in c.paths)) for k, c in TYPICAL.items()} | {
    k: GEOMETRY[k].but(tuned="stencil", only_tuned=True)
    for k in ("3x3-one-channel", "grey-whole-tiles", "5x5-strips", "5x5x5")
}


@pytest.mark.parametrize(
    ("path", "case"), on_all_paths(in_types(_FLOAT64, "float64"), every_set=True)
)
def test_float64(path, case):
    with jax.enable_x64():
        check_step(path, case)


_LONG_1D = TYPICAL["1d"].but(shape=(1, 300, 3), window=(15,), labels="cells")
_EPILOGUES = [
    ("float32", None, True),
    ("float32", "relu", True),
    ("float32", "sigmoid", False),
    ("float32", "hard_swish", False),
    ("float32", "gelu", False),
    ("float32", "silu", False),
    ("float32", "gelu_exact", True),
    ("float32", "relu6", False),
    ("bfloat16", "silu", False),
    ("bfloat16", None, False),
    ("bfloat16", "relu", False),
    ("float16", "gelu", True),
]


@pytest.mark.parametrize("pad_label", [1, None])
@pytest.mark.parametrize(("dtype", "activation", "with_residual"), _EPILOGUES)
@pytest.mark.parametrize(("path", "case"), on_all_paths(TYPICAL | {"1d-15": _LONG_1D}))
def test_bias_residual_activation(path, case, dtype, activation, with_residual, pad_label):
    check_epilogue(path, case.but(dtype=dtype, pad_label=pad_label), activation, with_residual)


_FROM_OUTPUTS = ("7x7-no-labels", "7x7-bands", "5x5-cropped", "3x3x3")


@needs_gpu
@pytest.mark.parametrize("activation", ["relu", "silu"])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("name", _FROM_OUTPUTS)
def test_a_kernel_gradient_that_applies_the_slope(name, dtype, activation):
    check_epilogue("diagonal", GEOMETRY[name].but(dtype=dtype, pad_label=None), activation, False)


def check_epilogue(path, case, activation, with_residual):
    case, pad_label = case.on(path), case.pad_label
    x, kernel, dy, regions = case.operands()
    bias = case.values(case.out_shape[-1:], 8)
    residual = case.values(case.out_shape, 9) if with_residual else None

    products = lambda *values: case.reference.products(
        *values, regions=regions, pad_label=pad_label
    )
    live = regions is None or (case.reference.propagate(regions) != pad_label)[..., None]
    offset = np.float64(bias) + (np.float64(residual) if with_residual else 0)
    z = products(x, kernel)[0] + offset
    z_size = products(abs(x), abs(kernel))[0] + abs(offset) + 1
    # Rounding may put a value on either side of a kink.
    dy = np.where((abs(z) < 0.05) | (abs(abs(z) - 3) < 0.05), np.zeros_like(dy), dy)
    dz = live * np.float64(dy) * slope(activation, z)
    dz_size = live * abs(np.float64(dy)) * z_size

    def conv(x, kernel, bias, residual):
        return case.conv(
            path, x, kernel, regions, bias=bias, residual=residual, activation=activation
        )

    def step(*operands):
        y, pull = jax.vjp(conv, *operands)
        return y, pull(jnp.asarray(dy))

    operands = (x, kernel, bias, residual)
    y, gradients = run_on(path, step, *operands)
    wanted_y, terms = live * ACTIVATIONS[activation](z), dy[..., 0].size
    assert_close(run_on(path, conv, *operands), wanted_y, live * z_size, terms)
    assert_close(y, wanted_y, live * z_size, terms, roundings=3)

    def backward(x, kernel, dz):
        return (*products(x, kernel, dz)[1:], dz.reshape(terms, -1).sum(0), dz)

    sizes = backward(abs(x), abs(kernel), dz_size)
    for gradient, wanted, size in zip(gradients, backward(x, kernel, dz), sizes, strict=True):
        if gradient is not None:
            assert_close(gradient, wanted, size, terms, roundings=3)
