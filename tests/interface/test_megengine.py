"""The MegEngine front end. test_megengine_vectors compares it with MegEngine's own results."""

import numpy as np
import pytest

import jax_rrconv as rr
from jax_rrconv import megengine

RNG = np.random.default_rng(0)
WEIGHT = RNG.integers(-3, 4, (2, 3, 4, 3, 5)).astype(np.float32)
INPUT = RNG.integers(-3, 4, (2, 8, 6, 7)).astype(np.float32)
LABELS = RNG.integers(2, size=(2, 6, 7), dtype=np.uint8)


@pytest.mark.parametrize("mode", ["cross_correlation", "CONVOLUTION"])
def test_weights(mode):
    kernel = megengine.kernel_from_weight(WEIGHT, mode)
    row, column = (0, 1) if mode == "cross_correlation" else (2, 3)
    assert (
        kernel.shape == (3, 5, 4, 6) and (kernel[row, column, :, 5] == WEIGHT[1, 2, :, 0, 1]).all()
    )
    np.testing.assert_array_equal(megengine.weight_from_kernel(kernel, 2, mode), WEIGHT)
    dense = megengine.kernel_from_weight(WEIGHT[0], mode)
    np.testing.assert_array_equal(megengine.weight_from_kernel(dense, 1, mode), WEIGHT[0])


def test_nchw4():
    packed = megengine.to_nchw4(INPUT)
    assert packed.shape == (2, 2, 6, 7, 4) and (packed[:, 1, ..., 2] == INPUT[:, 6]).all()
    np.testing.assert_array_equal(megengine.from_nchw4(packed), INPUT)


@pytest.mark.parametrize("bias_shape", [(6,), (1, 6, 1, 1)])
def test_it_is_region_conv_on_other_layouts(bias_shape):
    bias, outs = np.arange(6.0), LABELS[:, ::2]
    y = megengine.region_restricted_conv(
        INPUT, WEIGHT, LABELS, outs, bias.reshape(bias_shape), (2, 1), (1, 2), groups=2
    )
    operands = np.moveaxis(INPUT, 1, -1), megengine.kernel_from_weight(WEIGHT), LABELS, outs
    wanted = rr.region_conv(
        *operands, bias=bias, strides=(2, 1), padding=(1, 2), feature_group_count=2
    )
    np.testing.assert_array_equal(y, np.moveaxis(wanted, -1, 1))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"groups": 1}, r"groups=1 needs \(1, out // groups"),
        ({"weight": WEIGHT[0, 0]}, r"weight has shape \(4, 3, 5\)"),
        ({"conv_mode": "flip"}, "conv_mode='flip'"),
        ({"compute_mode": "float16"}, "compute_mode='float16'"),
        ({"bias": np.ones((6, 1))}, r"bias has shape \(6, 1\)"),
    ],
)
def test_errors(changes, message):
    arguments = {"weight": WEIGHT, "rin": LABELS, "rout": LABELS, "padding": (1, 2), "groups": 2}
    with pytest.raises(ValueError, match=f"region_restricted_conv: .*{message}"):
        megengine.region_restricted_conv(INPUT, **arguments | changes)
