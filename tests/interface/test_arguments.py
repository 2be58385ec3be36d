"""The ordinary variations of each argument just work."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_rrconv as rr
from tests.support.cases import Case

CASE = Case((2, 5, 6, 4), (3, 2), groups=2, out_channels=6)
X, KERNEL, _, REGIONS = CASE.operands(integers=True)
conv = partial(rr.region_conv, feature_group_count=2)


@pytest.mark.parametrize(
    "numbers",
    [
        ("NCHW", "OIHW", "NCHW"),
        ("NHWC", "HWIO", "NCHW"),
        ("CWHN", "WOIH", "HNCW"),
        ("NWHC", "HWIO", "NHWC"),
    ],
    ids="-".join,
)
def test_dimension_numbers(numbers):
    def arranged(array, source, target):
        return array.transpose([source.index(axis) for axis in target if axis in source])

    lhs, rhs, out = numbers
    x, kernel = arranged(X, "NHWC", lhs), arranged(KERNEL, "HWIO", rhs)
    strides = [{"H": 1, "W": 2}[axis] for axis in rhs if axis in "HW"]
    wanted = lax.conv_general_dilated(x, kernel, strides, "SAME", None, None, numbers, 2)
    for spelling in (
        numbers,
        list(numbers),
        lax.conv_dimension_numbers(x.shape, kernel.shape, numbers),
    ):
        options = {"strides": strides, "dimension_numbers": spelling, "feature_group_count": 2}
        np.testing.assert_array_equal(
            rr.grouped_conv(x, kernel, residual=wanted, **options), 2 * wanted
        )

    out_regions = REGIONS[:, ::-1, ::2]
    wanted = arranged(
        np.asarray(conv(X, KERNEL, REGIONS, out_regions, strides=(1, 2))), "NHWC", out
    )
    labels = (
        arranged(a, "NHW", "N" + order.replace("N", ""))
        for a, order in ((REGIONS, lhs), (out_regions, out))
    )
    np.testing.assert_array_equal(rr.region_conv(x, kernel, *labels, **options), wanted)


def test_batch_axes_may_be_missing_or_repeated():
    wanted = conv(X, KERNEL, REGIONS)
    np.testing.assert_array_equal(conv(X[1], KERNEL, REGIONS[1]), wanted[1])
    np.testing.assert_array_equal(
        conv(np.stack([X] * 3), KERNEL, np.stack([REGIONS] * 3))[2], wanted
    )


def test_labels_may_be_shared_by_the_batch():
    wanted = conv(X, KERNEL, REGIONS[[0, 0]])
    np.testing.assert_array_equal(conv(X, KERNEL, REGIONS[0]), wanted)
    np.testing.assert_array_equal(conv(X, KERNEL, REGIONS[:1], REGIONS[[0, 0]]), wanted)


def test_lists_and_numpy_integers():
    wanted = conv(X, KERNEL, REGIONS, strides=(1, 2), padding=((1, 0), (2, 2)), pad_label=1)
    options = {
        "strides": np.array([1, 2]),
        "padding": [[1, np.int8(0)], np.int64(2)],
        "pad_label": np.uint8(1),
    }
    from_lists = lambda: rr.region_conv(
        X.tolist(), KERNEL.tolist(), REGIONS.tolist(), feature_group_count=np.int64(2), **options
    )
    np.testing.assert_array_equal(jax.jit(from_lists)(), wanted)


@pytest.mark.parametrize(
    ("x_type", "kernel_type", "bias_type", "result_type"),
    [
        ("bfloat16", "float32", "bfloat16", "float32"),
        ("bfloat16", "float16", "float16", "float32"),
        ("uint8", "float16", "float16", "float16"),
        ("bfloat16", "bfloat16", "float32", "float32"),
    ],
)
def test_values_promote(x_type, kernel_type, bias_type, result_type):
    x, kernel, bias = (
        jnp.asarray(abs(X), x_type),
        jnp.asarray(KERNEL, kernel_type),
        jnp.ones(6, bias_type),
    )
    y = conv(x, kernel, REGIONS, bias=bias)
    assert y.dtype == result_type
    np.testing.assert_array_equal(y, conv(abs(X), KERNEL, REGIONS) + 1)


@pytest.mark.parametrize("labelled", [False, True])
@pytest.mark.parametrize(
    ("shape", "padding", "out_shape"),
    [
        ((0, 5, 6, 4), "SAME", (0, 5, 6, 6)),
        ((2, 2, 6, 4), "VALID", (2, 0, 5, 6)),
        ((2, 0, 6, 4), "SAME", (2, 0, 6, 6)),
    ],
)
def test_nothing_to_do(shape, padding, out_shape, labelled):
    labels = [np.zeros(shape[:-1], int)] if labelled else []
    op = rr.region_conv if labelled else rr.grouped_conv
    f = lambda x, kernel, bias: op(
        x, kernel, *labels, bias=bias, padding=padding, feature_group_count=2
    )
    y, pull = jax.vjp(f, np.ones(shape, np.float32), KERNEL, np.ones(6, np.float32))
    assert y.shape == out_shape
    assert not any(gradient.any() for gradient in pull(y))


@pytest.mark.parametrize(
    ("setting", "wanted"), [("highest", "HIGHEST"), ("tensorfloat32", "HIGH"), (None, "DEFAULT")]
)
def test_precision_follows_the_setting_at_the_call(setting, wanted):
    def f(x):
        with jax.default_matmul_precision(setting):
            return conv(x, KERNEL, REGIONS, implementation="xla")

    text = jax.jit(f).lower(X).as_text()
    assert f"precision = [{wanted}, {wanted}]" in text


@pytest.mark.parametrize(
    ("precision", "setting"),
    [
        (lax.DotAlgorithmPreset.F32_F32_F32, None),
        ("BF16_BF16_F32_X3", "highest"),
        (lax.DotAlgorithm(np.float32, np.float32, np.float32), None),
        (None, "TF32_TF32_F32"),
        (("highest", "default"), "F32_F32_F32"),
    ],
    ids=str,
)
def test_precision_is_that_of_the_convolution_of_lax(precision, setting):
    numbers = ("NHWC", "HWIO", "NHWC")
    options = {"feature_group_count": 2, "precision": precision, "dimension_numbers": numbers}
    ours = partial(rr.grouped_conv, implementation="xla", **options)
    theirs = partial(lax.conv_general_dilated, window_strides=(1, 1), padding="SAME", **options)
    with jax.default_matmul_precision(setting):
        texts = [jax.jit(f).lower(X, KERNEL).as_text() for f in (ours, theirs)]
    (found,), (wanted,) = (re.findall(r"precision_config = \[.*?\]", text) for text in texts)
    assert found == wanted


@pytest.mark.parametrize(
    ("spelling", "name"),
    [("swish", "silu"), (jax.nn.swish, "silu"), (jax.nn.hard_silu, "hard_swish")]
    + [(getattr(jax.nn, name), name) for name in ("relu", "relu6", "sigmoid", "gelu")],
)
def test_other_spellings_of_an_activation_give_the_same_program(spelling, name):
    program = lambda a: str(jax.make_jaxpr(partial(conv, activation=a))(X, KERNEL, REGIONS))
    assert program(spelling) == program(name) != program(None)
