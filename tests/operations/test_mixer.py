"""causal_conv1d against its formula."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_rrconv as rr
from tests.support.paths import cpu_paths, implementation, on_path, run_on
from tests.support.tolerance import assert_trees_close

_RNG = np.random.default_rng(0)
X, KERNEL = _RNG.standard_normal((2, 19, 24), np.float32), _RNG.standard_normal((4, 8), np.float32)
REGIONS = np.repeat([[0, 1, 2, -1], [5, -1, 5, 3]], [5, 1, 9, 4], 1)
BLOCKS = {
    "mamba-2": {"channels": slice(13, 21), "activation": "silu", "bias": KERNEL[0]},
    "lfm2": {"in_gate": slice(8), "out_gate": slice(8, 16), "channels": slice(-8, None)},
    "canon": {"channels": slice(8), "skip": slice(8), "activation": "gelu"},
    "arrays": {"channels": slice(1, None, 3), "in_gate": X[..., :8], "skip": -X[..., 8:16]},
}


def formula(x, kernel, channels, in_gate=1, out_gate=1, skip=0, bias=0, activation=None):
    in_gate, out_gate, skip = (
        x[..., a] if isinstance(a, slice) else a for a in (in_gate, out_gate, skip)
    )
    inputs, z = in_gate * x[..., channels], bias
    for back in range(len(kernel)):
        counts = (np.roll(REGIONS, back, 1) == REGIONS) & (np.arange(x.shape[1]) >= back)
        z = z + counts[..., None] * jnp.roll(inputs, back, 1) * kernel[-1 - back]
    y = skip + out_gate * (getattr(jax.nn, activation)(z) if activation else z)
    return y * (REGIONS != -1)[..., None]


def step_of(conv):
    def step(x, kernel, dy):
        y, pull = jax.vjp(conv, x, kernel)
        return y, pull(dy)

    return step


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize("path", [on_path(p) for p in ("xla", "sequence", *cpu_paths("depthwise"))])
def test_values_and_gradients_with_nan_under_the_pad_label(path, block):
    options, dy = BLOCKS[block], X[..., 3:11]
    ours = lambda x, kernel: rr.causal_conv1d(
        x, kernel, REGIONS, pad_label=-1, implementation=implementation(path), **options
    )
    poison = lambda a: np.where((REGIONS == -1)[..., None], np.nan, a)
    with jax.numpy_rank_promotion("allow"):
        wanted = jax.jit(step_of(lambda x, k: formula(x, k, **options)))(X, KERNEL, dy)
    assert_trees_close(run_on(path, step_of(ours), poison(X), KERNEL, poison(dy)), wanted)


def test_the_result_has_the_type_of_x_and_gradients_those_of_the_parameters():
    conv = lambda x, kernel: rr.causal_conv1d(x, kernel[:, None], **BLOCKS["mamba-2"])
    x = X.astype(jnp.bfloat16)
    y, (dx, dkernel) = jax.eval_shape(step_of(conv), x, KERNEL, x[..., :8])
    assert (y.dtype, dx.dtype, dkernel.dtype) == (x.dtype, x.dtype, KERNEL.dtype)


def test_lists_dilation_and_no_batch():
    y = rr.causal_conv1d([[1.0], [2], [4], [8]], [[1], [10]], kernel_dilation=2)
    assert y[:, 0].tolist() == [10, 20, 41, 82]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": X[0, 0]}, "last axes must be tokens and channels"),
        ({"x": X.astype(int)}, "x is int"),
        ({"kernel": KERNEL.reshape(2, 2, 8)}, r"must be \(window, channels\)"),
        ({"kernel": KERNEL * 1j}, "kernel must hold real numbers"),
        ({"channels": None}, "Pass channels"),
        ({"channels": None, "kernel": np.ones((24, 4))}, "The window comes first"),
        ({"channels": (0, 8)}, "channels must be a slice"),
        ({"channels": slice(20, 28)}, "must lie within the 24 channels"),
        ({"in_gate": slice(9)}, "in_gate selects 9 of the 24 channels"),
        ({"skip": X}, r"skip has shape \(2, 19, 24\)"),
        ({"bias": KERNEL}, r"bias has shape \(4, 8\)"),
    ],
)
def test_errors(changes, message):
    with pytest.raises((TypeError, ValueError), match=f"^causal_conv1d: .*{message}"):
        rr.causal_conv1d(**{"x": X, "kernel": KERNEL, "channels": slice(8)} | changes)
