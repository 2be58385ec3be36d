"""Outside jit, a call is one program that is traced once."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_rrconv as rr

X, KERNEL, LABELS = jnp.ones((1, 6, 16)), jnp.ones((3, 1, 16)), jnp.zeros((1, 6), int)
_DEPTHWISE = {"feature_group_count": 16}
CALLS = {
    "drop-in": lambda: rr.conv_general_dilated(
        X, KERNEL, [1], "SAME", None, None, ("NWC", "WIO", "NWC"), 16
    ),
    "region_conv": lambda: rr.region_conv(
        np.asarray(X), KERNEL, LABELS, normalize="count", empty_value=float("nan"), **_DEPTHWISE
    ),
    "causal_conv1d": lambda: rr.causal_conv1d(X, KERNEL, skip=slice(None), activation=jax.nn.silu),
    "causal_conv_step": lambda: rr.causal_conv_step(
        rr.CausalState(X[:, :2], LABELS[:, :2], LABELS[:, :2] == 0), X, KERNEL, **_DEPTHWISE
    )[0],
    "region_pool": lambda: rr.region_pool(X, LABELS, pool_window=[2]),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_second_call_checks_and_traces_nothing(name, monkeypatch):
    first = CALLS[name]()
    monkeypatch.setattr("jax_rrconv._src.arguments.conv.Conv.__init__", None)
    np.testing.assert_array_equal(CALLS[name](), first)


def test_options_that_only_compare_equal_do_not_share_a_program():
    assert rr.grouped_conv(X, KERNEL, strides=2, **_DEPTHWISE).shape == (1, 3, 16)
    with pytest.raises(TypeError, match="strides must be an integer"):
        rr.grouped_conv(X, KERNEL, strides=2.0, **_DEPTHWISE)


def test_values_are_checked_at_every_call():
    state, ones = rr.CausalState.empty(1, 3, 16), np.ones((3, 1, 1), np.int8)
    step = lambda n: rr.causal_conv_step(state, X, KERNEL, lengths=n, **_DEPTHWISE)
    int8 = lambda scale: rr.quantized_conv(ones, ones, x_scale=scale, kernel_scale=1, out_scale=1)
    smooth = lambda kernel: rr.region_conv(X, kernel, normalize="weight", **_DEPTHWISE)
    step(6), int8(0.5), smooth(KERNEL)
    with pytest.raises(ValueError, match="lengths must be from 0"):
        step(7)
    with pytest.raises(ValueError, match=r"x_scale has the value -0\.5"):
        int8(-0.5)
    with pytest.warns(UserWarning, match="cancel") as caught:
        smooth(KERNEL.at[0].set(-2))
    assert caught[0].filename == __file__


def test_an_update_is_traced_once_and_its_requests_are_checked_each_time(monkeypatch):
    pool = jnp.zeros((8, 2, 16))
    update = lambda slots: rr.causal_conv1d_update(pool, X[0], KERNEL, slots)[0]
    first = update(jnp.arange(6))
    monkeypatch.setattr("jax_rrconv._src.api.sequences.parse_mixer", None)
    np.testing.assert_array_equal(update(jnp.arange(6)), first)
    with pytest.raises(ValueError, match="slot 0 to two requests"):
        update(jnp.arange(6) // 2)


def test_options_may_be_arrays():
    y = rr.region_conv(
        X, KERNEL, LABELS, pad_label=jnp.int32(0), strides=np.array([2]), **_DEPTHWISE
    )
    assert y.shape == (1, 3, 16) and not y.any()


def test_an_argument_given_twice_is_an_error():
    with pytest.raises(TypeError, match="multiple values for argument 'kernel'"):
        rr.grouped_conv(X, KERNEL, kernel=KERNEL)
