"""Bad input fails while tracing, with the argument, its value and the rule."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_rrconv as rr

ones = lambda *shape, dtype=np.float32: np.ones(shape, dtype)
GOOD = {"x": ones(2, 8, 9, 6), "kernel": ones(3, 3, 6, 4), "regions": ones(2, 8, 9, dtype=int)}

BAD = [
    ({"x": ones(9, 6)}, ValueError, "x has shape (9, 6) ... 2 spatial axes"),
    ({"x": "image"}, TypeError, "x must be an array of numbers"),
    ({"x": {"image": GOOD["x"]}}, TypeError, "x must be an array of numbers; got a dict"),
    ({"kernel": {"w": GOOD["kernel"]}}, TypeError, "kernel must be an array ... got a dict"),
    ({"regions": {0, 1}}, TypeError, "regions must be an array of ... labels; got a set"),
    ({"x": ones(2, 6, 8, 9)}, ValueError, "pass dimension_numbers=('NCHW', 'HWIO', 'NCHW')"),
    (
        {"x": ones(2, 6, 8, 9), "kernel": ones(4, 3, 5, 5), "feature_group_count": 2},
        ValueError,
        "If they are NCHW and OIHW, pass dimension_numbers=('NCHW', 'OIHW', 'NCHW')",
    ),
    ({"kernel": ones(4, 6, 3, 3)}, ValueError, "pass dimension_numbers=('NHWC', 'OIHW', 'NHWC')"),
    ({"x": None}, TypeError, "x must be an array of numbers"),
    ({"x": ones(2, 8, 9, 6, dtype=np.complex64)}, TypeError, "one of float32 ... x is complex64"),
    (
        {"x": ones(2, 8, 9, 6, dtype=np.int8), "kernel": ones(3, 3, 6, 4, dtype=np.int8)},
        TypeError,
        "kernel is int8",
    ),
    ({"kernel": ones(3, 3)}, ValueError, "kernel has shape (3, 3) ... 1 to 3 window axes"),
    ({"kernel": ones(0, 3, 6, 4)}, ValueError, "kernel has shape (0, 3, 6, 4) ... not be empty"),
    (
        {"kernel": ones(3, 3, 1, 6)},
        ValueError,
        "kernel has shape (3, 3, 1, 6) ... pass feature_group_count=6",
    ),
    (
        {"feature_group_count": 4},
        ValueError,
        "feature_group_count=4 must divide the 6 input channels",
    ),
    (
        {"feature_group_count": 3},
        ValueError,
        "feature_group_count=3 must divide the 4 output channels",
    ),
    ({"feature_group_count": 0}, ValueError, "feature_group_count=0 must be at least 1"),
    ({"feature_group_count": 1.5}, TypeError, "feature_group_count must be an integer; got 1.5"),
    (
        {"regions": ones(2, 8, 9)},
        TypeError,
        "regions must hold integer or bool labels; got float32",
    ),
    ({"regions": None, "out_regions": GOOD["regions"]}, ValueError, "out_regions needs regions"),
    ({"empty_value": np.nan}, ValueError, "empty_value=nan ... needs normalize="),
    ({"empty_value": [0], "normalize": "count"}, TypeError, "must be one real number; got [0]"),
    ({"empty_value": None, "normalize": "count"}, TypeError, "must be one real number; got None"),
    ({"padding_mode": "circular"}, ValueError, "padding_mode='circular' must be one of ... 'wrap'"),
    ({"padding_mode": None}, ValueError, "padding_mode=None must be one of 'zeros'"),
    (
        {"padding_mode": ["wrap"]},
        ValueError,
        "padding_mode=['wrap'] has 1 entries ... single string",
    ),
    ({"padding_mode": "edge", "padding": "CIRCULAR"}, ValueError, "'CIRCULAR' ... contradicts"),
    (
        {"x": ones(2, 0, 9, 6), "regions": None, "padding": 2, "padding_mode": "wrap"},
        ValueError,
        "padding_mode='wrap' cannot pad an empty spatial shape (0, 9)",
    ),
    (
        {"regions": ones(2, 8, 9, 1, dtype=int)},
        ValueError,
        "regions has shape (2, 8, 9, 1) ... no channel axis: (2, 8, 9)",
    ),
    (
        {"regions": ones(3, 8, 9, dtype=int)},
        ValueError,
        "regions has shape (3, 8, 9) ... (8, 9) to share",
    ),
    (
        {"out_regions": GOOD["regions"], "strides": 2},
        ValueError,
        "out_regions has shape (2, 8, 9) ... (2, 4, 5)",
    ),
    ({"pad_label": 0.5}, TypeError, "pad_label must be an integer; got 0.5"),
    ({"normalize": True}, ValueError, "normalize=True must be None or one of 'count', 'weight'"),
    ({"bias": ones(1, 4)}, ValueError, "bias has shape (1, 4); it must be (4,)"),
    ({"residual": GOOD["x"]}, ValueError, "residual has shape (2, 8, 9, 6) ... (2, 8, 9, 4)"),
    ({"activation": "tanh"}, ValueError, "activation='tanh' must be None, one of 'relu'"),
    ({"activation": jax.nn.elu}, ValueError, "activation= ... one of 'relu'"),
    ({"strides": 0}, ValueError, "strides=0 must be at least 1"),
    ({"strides": (1, 1, 1)}, ValueError, "strides=(1, 1, 1) has 3 entries ... 2 spatial axes"),
    ({"kernel_dilation": (1, -1)}, ValueError, "kernel_dilation=(1, -1) must be at least 1"),
    ({"kernel_dilation": 2**32}, ValueError, "kernel_dilation=4294967296 ... at most 2^30"),
    ({"strides": 2**63}, ValueError, "strides=9223372036854775808 ... below 2^63"),
    ({"padding": [(0, 2**30 + 1), 0]}, ValueError, "padding=[(0, 1073741825), 0] ... at most 2^30"),
    ({"padding": "FULL"}, ValueError, "padding='FULL' must be one of SAME"),
    ({"padding": "CAUSAL"}, ValueError, "padding='CAUSAL' needs 1 spatial axis"),
    ({"padding": [(1, 2, 3), 1]}, ValueError, "padding=[(1, 2, 3), 1] ... (low, high)"),
    ({"padding": -5}, ValueError, "padding=-5 crops more than ... (8, 9)"),
    (
        {"dimension_numbers": ("NCW", "OIW", "NCW")},
        ValueError,
        "dimension_numbers=('NCW', 'OIW', 'NCW') does not fit",
    ),
    ({"precision": "exact"}, ValueError, "precision='exact' must be None, a lax.Precision"),
    (
        {"implementation": "cudnn"},
        ValueError,
        "implementation='cudnn' must be None or one of 'native', 'xla'",
    ),
]


VALUES = {"x": GOOD["x"], "kernel": GOOD["kernel"]}
INT8 = {name: a.astype(np.int8) for name, a in VALUES.items()}

BAD_MASKED = [
    ({"padding": "VALID"}, ValueError, "mask has shape (8, 9) ... (6, 7) ... propagate_mask"),
    (
        {"mask": ones(2, 8, 9, dtype=int), "strides": 2},
        ValueError,
        "(2, 8, 9) ... (4, 5) ... propagate_mask",
    ),
    (
        {"mask": ones(2, 8, 9, 1, dtype=bool)},
        ValueError,
        "mask has shape (2, 8, 9, 1) ... (2, 8, 9)",
    ),
    ({"mask": True}, ValueError, "mask has shape () ... (8, 9)"),
    ({"mask": ones(8, 9)}, TypeError, "mask must hold bools or integers; got float32"),
    ({"mask": None}, TypeError, "mask must hold bools or integers; got None"),
    ({"mask": [[1], [1, 0]]}, TypeError, "mask must be an array of bools or integers"),
]
BAD_PARTIAL = [
    ({"mask": ones(2, 8, 9)}, TypeError, "mask must hold bools or integers; got float32"),
    (
        {"mask": ones(2, 9, 8, dtype=bool)},
        ValueError,
        "(2, 9, 8) ... of x ... (2, 8, 9) ... by channel",
    ),
    (
        {"mask": ones(2, 8, 9, 3, dtype=bool)},
        ValueError,
        "(2, 8, 9, 3) ... shape of x, (2, 8, 9, 6)",
    ),
    (
        {"mask": ones(3, 8, 9, 1, dtype=bool)},
        ValueError,
        "(3, 8, 9, 1) ... shape of x, (2, 8, 9, 6)",
    ),
    (
        {"mask": ones(2, 1, 9, 6, dtype=bool)},
        ValueError,
        "(2, 1, 9, 6) ... shape of x, (2, 8, 9, 6)",
    ),
]
BAD_POOL = [
    ({"pool": "min"}, ValueError, "pool='min' must be 'max' or 'avg'"),
    ({"pool": None}, ValueError, "pool=None must be 'max' or 'avg'"),
    ({"pool_window": 0}, ValueError, "pool_window=0 must be at least 1"),
    ({"pool_window": 2.0}, TypeError, "pool_window must be an integer; got 2.0"),
    ({"pool_window": (2, 2, 2)}, ValueError, "pool_window=(2, 2, 2) has 3 entries"),
    ({"pool_window": 9}, ValueError, "pool_window=9 must fit ... (8, 9)"),
    ({"pool_window": 2**16}, ValueError, "pool_window=65536 must have at most 2^30 positions"),
    ({"pool_strides": [1, 0]}, ValueError, "pool_strides=[1, 0] must be at least 1"),
    ({"pool_padding": "CIRCULAR"}, ValueError, "pool_padding='CIRCULAR' must be one of SAME"),
    ({"pool_padding": [(1, 1, 1), 0]}, ValueError, "pool_padding=[(1, 1, 1), 0] ... (low, high)"),
    ({"pool_padding": -5}, ValueError, "pool_padding=-5 crops more than"),
    (
        {"residual": ones(2, 4, 4, 4)},
        ValueError,
        "residual has shape (2, 4, 4, 4) ... (2, 8, 9, 4)",
    ),
]
BAD_QUANTIZED = [
    ({"x": GOOD["x"]}, TypeError, "x must be int8; got float32"),
    ({"kernel": ones(3, 3, 6, 4, dtype=np.uint8)}, TypeError, "kernel must be int8; got uint8"),
    ({"x": [[[[300] * 6]]]}, ValueError, "x has values from 300 to 300; they must fit in int8"),
    ({"bias": ones(4)}, TypeError, "bias must be int32; got float32"),
    ({"bias": np.full(4, 1 << 40)}, ValueError, "bias has values ... must fit in int32"),
    ({"x_scale": 0}, ValueError, "x_scale has the value 0; a scale must be positive and finite"),
    ({"x_scale": ones(4)}, ValueError, "x_scale has shape (4,); it must be a scalar"),
    ({"kernel_scale": [1, 1, -2, 1]}, ValueError, "kernel_scale has the value -2"),
    ({"kernel_scale": ones(6)}, ValueError, "kernel_scale has shape (6,) ... (4,), one per output"),
    ({"out_scale": np.nan}, ValueError, "out_scale has the value nan"),
    ({"out_scale": jnp.asarray(np.inf)}, ValueError, "out_scale has the value inf"),
    ({"out_scale": None}, TypeError, "out_scale must hold real numbers; got None"),
    (
        {"x_scale": 1e-30, "kernel_scale": 1e-30},
        ValueError,
        "x_scale * kernel_scale has the value 0",
    ),
]
BAD_MATMUL = [
    ({"a": ones(2, 3, 4)}, ValueError, "a has shape (2, 3, 4); it must have 2 axes"),
    ({"b": ones(4)}, ValueError, "b has shape (4,); it must have 2 axes"),
    ({"transpose_b": True}, ValueError, "b has shape (4, 5) with transpose_b=True ... 4 and 5"),
    ({"transpose_a": "yes"}, TypeError, "transpose_a must be True or False ... 'yes'"),
    ({"a": ones(3, 4, dtype=np.int8), "b": ones(4, 5, dtype=np.int8)}, TypeError, "a is int8"),
]
CALLS = [
    (rr.region_conv, GOOD, BAD),
    (rr.masked_conv, VALUES | {"mask": ones(8, 9, dtype=bool)}, BAD_MASKED),
    (rr.partial_conv, VALUES, BAD_PARTIAL),
    (rr.conv_pool, VALUES | {"pool_window": 2}, BAD_POOL),
    (rr.quantized_conv, INT8 | {"x_scale": 1, "kernel_scale": 1, "out_scale": 1}, BAD_QUANTIZED),
    (rr.conv1x1_matmul, {"a": ones(3, 4), "b": ones(4, 5)}, BAD_MATMUL),
    (
        rr.propagate_mask,
        {"kernel_size": (3, 3)},
        [({"mask": [1, 0]}, ValueError, "mask has shape (2,) ... 2 axes")],
    ),
]


@pytest.mark.parametrize(
    ("function", "arguments", "error", "message"),
    [
        pytest.param(function, good | changes, error, message, id=message)
        for function, good, bad in CALLS
        for changes, error, message in bad
    ],
)
def test_bad_arguments(function, arguments, error, message):
    pattern = f"^{function.__name__}: .*" + ".*".join(map(re.escape, message.split(" ... ")))
    with pytest.raises(error, match=pattern):
        jax.eval_shape(lambda: function(**arguments))


@pytest.mark.parametrize("name", ["pad_label", "strides"])
def test_traced_options(name):
    with pytest.raises(TypeError, match=f"{name} must be known while tracing"):
        jax.eval_shape(lambda value: rr.region_conv(**GOOD, **{name: value}), 1)


def test_wide_numpy_labels_beside_traced_ones():
    wide = GOOD | {"regions": GOOD["regions"] << 40}
    with pytest.raises(ValueError, match="more than 32 bits"):
        jax.eval_shape(
            lambda labels: rr.region_conv(**wide, out_regions=labels), jnp.ones((8, 9), int)
        )


def test_other_functions_name_themselves():
    with pytest.raises(ValueError, match=r"^grouped_conv: strides=0"):
        rr.grouped_conv(GOOD["x"], GOOD["kernel"], strides=0)
    with pytest.raises(ValueError, match=r"^propagate_regions: regions has shape \(2,\).*2 axes"):
        rr.propagate_regions([0, 1], (3, 3))


def test_native_on_another_platform_says_why():
    native = jax.jit(lambda: rr.region_conv(**GOOD, implementation="native"))
    with pytest.raises(ValueError, match=r"implementation='native' cannot run.*NVIDIA GPU"):
        native.trace().lower(lowering_platforms=("tpu",))
