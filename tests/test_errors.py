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
    ({"regions": None}, TypeError, "regions must hold integer or bool labels; got None"),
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
    ({"activation": "tanh"}, ValueError, "activation='tanh' must be None or one of 'relu'"),
    ({"activation": jax.nn.relu}, ValueError, "activation= ... one of 'relu'"),
    ({"strides": 0}, ValueError, "strides=0 must be at least 1"),
    ({"strides": (1, 1, 1)}, ValueError, "strides=(1, 1, 1) has 3 entries ... 2 spatial axes"),
    ({"kernel_dilation": (1, -1)}, ValueError, "kernel_dilation=(1, -1) must be at least 1"),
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


@pytest.mark.parametrize(("changes", "error", "message"), BAD, ids=[row[2] for row in BAD])
def test_bad_arguments(changes, error, message):
    pattern = "^region_conv: .*" + ".*".join(map(re.escape, message.split(" ... ")))
    with pytest.raises(error, match=pattern):
        jax.eval_shape(lambda: rr.region_conv(**GOOD | changes))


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


def test_native_without_a_gpu_says_why():
    native = jax.jit(lambda: rr.region_conv(**GOOD, implementation="native"))
    with pytest.raises(ValueError, match=r"implementation='native' cannot run.*NVIDIA GPU"):
        native.trace().lower(lowering_platforms=("cpu",))
