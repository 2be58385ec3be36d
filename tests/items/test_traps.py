"""What packing gets wrong when it is done by hand, and what per_item refuses."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_rrconv as rr
from tests.items.separate import assert_close, attend, check, conv, normal, weights

ONES = np.ones((3, 1, 1), np.float32)


def mapped(fn, *items, shape=(1, 32), **options):
    """On sequences of one channel, with a slot to spare."""
    columns = [np.array(item, np.float32)[:, None] for item in items]
    result = jax.jit(rr.per_item(fn))(rr.pack(columns, shape, max_items=len(items) + 1, **options))
    if isinstance(result, rr.Packed):
        return [np.ravel(item).tolist() for item in rr.unpack(result)]
    return np.asarray(result).tolist()


def test_the_canvas_is_not_taken_for_the_item():
    items = [1, 2, 6], [4, 4]
    assert mapped(jnp.mean, *items) == [3, 4, 0]
    assert mapped(lambda x: x.shape[0], *items) == [3, 2, 0]
    table = jnp.array([[10.0], [20], [30], [40]])
    assert mapped(lambda x: x + table[: x.shape[0]], *items) == [[11, 22, 36], [14, 24]]


def test_same_padding_follows_each_items_size():
    items = [1, 2, 4, 8, 16], [1, 2, 4, 8, 16, 32]
    assert mapped(lambda x: conv(x, ONES, 2), *items, align=2) == [[3, 14, 24], [7, 28, 48]]


def test_valid_keeps_only_an_items_own_frames():
    def features(x):
        for taps, stride in (10, 5), *[(3, 2)] * 4, *[(2, 2)] * 2:
            x = conv(x, weights(taps, 1, 1), stride, "VALID")
        return jax.nn.standardize(x, 0, epsilon=1e-12)

    clips = normal((15_760, 1), (7_000, 1))
    results = rr.unpack(jax.jit(rr.per_item(features))(rr.pack(clips, (1, 23_040), align=320)))
    assert [len(frames) for frames in results] == [49, 21]
    assert_close(results, [jax.jit(features)(clip) for clip in clips])


def strided(x):
    for _ in range(5):
        x = conv(x, weights(3, 3, 1, 1), 2)
    return x


def skip(x):
    return x + conv(x, weights(3, 3, 1, 1), 2).repeat(2, 0).repeat(2, 1)


@pytest.mark.parametrize(
    ("fn", "options", "remedy"),
    [
        (strided, {"align": 8}, "align=8, which .* with align=32"),
        (skip, {}, "with align=2, multiple_of=2"),
        (lambda x: jnp.pad(x, ((1, 2), (0, 0), (0, 0)), "edge"), {}, r"with gap=\(3, 0\)"),
    ],
)
def test_an_error_gives_the_packing_that_the_model_needs(fn, options, remedy):
    packed = rr.pack(normal((8, 8, 1), (8, 8, 1)), (1, 64, 64), **options)
    with pytest.raises(ValueError, match=remedy):
        jax.eval_shape(rr.per_item(fn), packed)


def test_nan_from_the_padding_reaches_no_gradient():
    def fn(params, x):
        y = x / jnp.linalg.norm(x, axis=1, keepdims=True) + jnp.log(x**2) + jnp.sqrt(abs(x))
        pooled = x.mean(0) / x.std(0)
        return (y + 1 / (x**2 + abs(x))).clip(-9, 9) @ params[0] * params[1], pooled @ params[
            0
        ] / params[1]

    check(fn, (weights(4, 3), 2 + weights(1, 3)[0, 0]), [(5,), (9,)])


def test_a_bias_does_not_fill_the_gaps():
    assert mapped(lambda x: (x + 10).sum(), [1, 2], [3], gap=2) == [23, 13, 0]
    assert mapped(lambda x: (conv(x, ONES) + 10).sum(), [1, 2], [3], gap=2) == [26, 13, 0]


@pytest.mark.parametrize("spoiler", [np.nan, np.inf])
def test_attention_does_not_multiply_a_neighbour_by_zero(spoiler):
    step = jax.jit(rr.per_item(lambda x: jnp.stack(jax.jvp(attend, (x,), (x,)), -1)))
    clip, other = normal((5, 4), (7, 4))
    clean, spoilt = (rr.unpack(step(rr.pack([clip, x], (1, 12)))) for x in (other, other * spoiler))
    np.testing.assert_array_equal(spoilt[0], clean[0])
    assert np.isnan(spoilt[1]).all()


def test_reflection_is_at_the_items_end():
    smooth = lambda x: conv(jnp.pad(x, ((1, 1), (0, 0)), "reflect"), ONES, 1, "VALID")
    assert mapped(smooth, [1, 2, 4], [8, 16], gap=2) == [[5, 7, 8], [40, 32]]


def test_padding_to_a_multiple_suits_every_size():
    pad = lambda x: jnp.pad(x, ((0, -x.shape[0] % 4), (0, 0)), "reflect")
    items = [1, 2, 3], [1, 2, 3, 4], [1, 2, 3, 4, 5]
    assert mapped(pad, *items, align=4) == [[1, 2, 3, 2], [1, 2, 3, 4], [1, 2, 3, 4, 5, 4, 3, 2]]


def test_a_loop_ends_for_each_item_by_itself():
    doubled = lambda x: lax.while_loop(lambda y: y.sum() < 9, lambda y: 2 * y, x)
    assert mapped(doubled, [1, 1], [9], [5]) == [[8, 8], [9], [10]]


def test_statistics_do_not_cancel():
    noise = np.ravel(normal(2_000))
    noise = (noise - noise.mean()) / noise.std()
    variances = mapped(jnp.var, 10_000 + noise, noise, shape=(1, 4_000))
    np.testing.assert_allclose(variances, [1, 1, 0], rtol=1e-3)


@pytest.mark.parametrize(
    ("fn", "cause"),
    [
        (lambda x: jnp.fft.fft(x, axis=0), "fft .*"),
        (lambda x: jnp.linalg.cholesky(x @ x.T), "cholesky .*"),
        (lambda x: lax.fori_loop(0, x.shape[0], lambda i, _: jax.debug.print(""), None), "while"),
        (lambda x: jnp.searchsorted(x[:, 0], 2.0), r"(searchsorted\)|all sizes, but)"),
        (lambda x: x if x.shape[0] > 10 else -x, "branches on 10 >= length"),
        (lambda x: x if x.shape == (7, 1) else -x, "branches on length == 7"),
        (lambda x: x / math.sqrt(x.shape[0]), "items of all sizes, but"),
        (lambda x: x[x.shape[0] // 2], "items of all sizes, but"),
    ],
)
def test_a_refusal_names_the_operation_and_the_line(fn, cause):
    with pytest.raises(
        TypeError, match=rf"{cause} at .*test_traps.py:{fn.__code__.co_firstlineno}"
    ):
        mapped(fn, [1, 2, 3])


def test_a_refusal_gives_the_cause_of_a_reworded_error():
    def layer(x):
        try:
            return x / np.sqrt(x.shape[0])
        except TypeError as error:
            raise type(error)("Exception encountered in a layer.") from None

    with pytest.raises(TypeError, match="need a fixed number, which length is not"):
        mapped(layer, [1, 2, 3])


def test_a_branch_on_a_remainder_asks_for_multiples():
    with pytest.raises(ValueError, match="Pack them with multiple_of=3"):
        mapped(lambda x: -x if x.shape[0] % 3 else x, [1, 2, 3])


def with_assertion(x):
    assert x.shape[0] <= 4
    return x.sum()


@pytest.mark.parametrize(
    ("fn", "unsuited", "message"),
    [
        (lambda x: conv(x, ONES, 1, "VALID").sum(), [1, 2], r"too small .* at least \(3,\)"),
        (lambda x: (x * jnp.ones((4, 1))[: x.shape[0]]).sum(), [1] * 5, "4 >= length to be True"),
        (with_assertion, [1] * 5, "4 >= length to be True"),
    ],
)
def test_an_item_that_does_not_suit_is_an_error_or_nan(fn, unsuited, message):
    np.testing.assert_array_equal(mapped(fn, [1, 2, 4], unsuited), [7, np.nan, 0])
    packed = rr.pack([np.ones((3, 1)), np.ones((len(unsuited), 1))], (1, 16))
    with pytest.raises(ValueError, match=f"item 1, .*{message}"):
        rr.per_item(fn)(packed)
