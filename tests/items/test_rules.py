"""Every kind of operation under per_item, against its separate calls."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_rrconv as rr
from tests.items.separate import attend, check, conv, pool
from tests.items.separate import weights as w
from tests.support.sampling import EXHAUSTIVE


@pytest.fixture(autouse=True)
def as_users_have_it():
    with jax.numpy_rank_promotion("allow"):
        yield


def resized(x, up, down, method):
    return jax.image.resize(x, (*(n * up // down for n in x.shape[:-1]), x.shape[-1]), method)


def padded(x, mode, **options):
    return jnp.pad(x, [(2, 1)] * (x.ndim - 1) + [(0, 0)], mode, **options)


def to_multiple(x, mode, multiple=4):
    extra = [-n % multiple for n in x.shape[:-1]]
    return jnp.pad(x, [(n // 2, n - n // 2) for n in extra] + [(0, 0)], mode)


def loops(x):
    """Their lengths depend on the item. JAX has no gradient for them."""
    x = lax.stop_gradient(x)
    draw = lambda i, state: (state[0] + x[i], jax.random.fold_in(state[1], i))
    total, key = lax.fori_loop(0, x.shape[0], draw, (jnp.zeros(4), jax.random.key(0)))
    shrunk = lax.while_loop(lambda y: ~(abs(y).sum() < 1) & ~jnp.isnan(y).any(), lambda y: y / 2, x)
    return total, jax.random.key_data(key), shrunk


def pixel_shuffle(x):
    h, width, _ = x.shape
    return x.reshape(h, width, 2, 2, -1).transpose(0, 2, 1, 3, 4).reshape(2 * h, 2 * width, -1)


def windows_attend(x):
    h, width, c = x.shape
    tokens = x.reshape(h // 2, 2, width // 2, 2, c).transpose(0, 2, 1, 3, 4).reshape(-1, 4, c)
    y = jax.vmap(attend)(tokens).reshape(h // 2, width // 2, 2, 2, c)
    return y.transpose(0, 2, 1, 3, 4).reshape(x.shape)


def flat_group_norm(x):
    groups = x.transpose(2, 0, 1).reshape(2, -1)
    y = (groups - groups.mean(1, keepdims=True)) / jnp.sqrt(groups.var(1, keepdims=True) + 1e-5)
    return y.reshape(4, *x.shape[:2]) * w(4, 1, 1)


def relative_shift(x):
    n = x.shape[0]
    return jax.nn.softmax(jnp.pad(x @ x.T, ((0, 0), (1, 0))).reshape(n + 1, n)[1:]) @ x


def distances(x):
    return jnp.arange(x.shape[0])[:, None] - jnp.arange(x.shape[0])


def recur(x, reverse):
    step = lambda state, frame: (
        state := jnp.tanh(state @ w(4, 4) + frame / jnp.abs(frame).sum()),
        state,
    )
    return lax.scan(step, jnp.zeros(4), x, reverse=reverse)


@jax.custom_jvp
def centred(x):
    return x - x.mean()


centred.defjvp(lambda xs, ts: (centred(*xs), 3 * ts[0] / xs[0].shape[0]))


@jax.custom_vjp
def clipped(x, scale):
    return x * scale


clipped.defvjp(
    lambda x, scale: (x * scale, x), lambda x, g: (g / jnp.linalg.norm(g), (g * x).mean())
)


def inner_grad(f, argument):
    return jax.grad(lambda a: jnp.sin(f(a)).sum())(argument)


def labels(x):
    return (x[..., 0] > 0).astype(jnp.int32)


# Each gives several results, which share one compilation. Those with "more" are for the long run.
SEQUENCES = {
    "other axes": lambda x: (
        jnp.tanh(x @ w(4, 6) + w(6)), jax.nn.standardize(x), x[:, ::2], x[:, np.array([3, 0])],
        jnp.concatenate([x, x**2], 1), x.reshape(-1, 2, 2).mT, x.argmax(1), w(3, 4)[labels(x)],
        jnp.interp(x, jnp.arange(-1.0, 2), w(3)),
    ),
    "reductions": lambda x: (
        x.sum(), x.var(0, ddof=1), x.max(), x.min(0), jax.nn.softmax(x, 0), (x > 0).sum(0),
        (x > 2).any(), x.argmax(0), jax.nn.softmax(x @ w(4)) @ x,
    ),
    "along the axis": lambda x: (
        x.cumsum(0), jnp.sort(x, 0), x[::-1], x[-1], x[1:] - x[:-1], x[1::2]
    ),
    "padding": lambda x: [padded(x, mode) for mode in ("constant", "edge", "reflect", "wrap")],
    "remainders": lambda x: [to_multiple(x, mode) for mode in ("edge", "reflect")],
    "positions": lambda x: (
        x + w(40, 4)[: x.shape[0]], x * jnp.arange(x.shape[0])[:, None], x / x.shape[0] ** 0.5,
        x + lax.slice_in_dim(w(50, 4), 0, x.shape[0]), jnp.asarray(x.size),
    ),
    "attention": lambda x: (
        attend(x, jnp.where(distances(x) >= 0, w(5)[distances(x).clip(0, 4)], -1e9)),
        jax.nn.dot_product_attention(*[x.reshape(1, -1, 2, 2)] * 3),
        jax.nn.dot_product_attention(*[x.reshape(1, -1, 2, 2)] * 3, local_window_size=(3, 1)),
    ),
    "control": lambda x: (
        lax.scan(lambda y, k: (conv(y, k), y.mean()), x, w(2, 3, 4, 4)),
        lax.cond(w(1)[0] > 0, lambda: x - x.mean(), lambda: jnp.ones_like(x)),
        jax.checkpoint(jax.jit(lambda y: jnp.sin(y) * y.mean(0)))(x),
        centred(x), clipped(x, jnp.float32(2)), loops(x),
    ),
    "more remainders": lambda x: (
        [to_multiple(x, mode, 16) for mode in ("constant", "wrap", "symmetric", "reflect")],
        x[x.shape[0] // 4 * 4 :].sum(0), jnp.concatenate([x, jnp.ones((x.shape[0] % 2, 4))]),
    ),
    "more attention": lambda x: (relative_shift(x), x @ x.T, attend(jnp.concatenate([w(1, 4), x]))),
    "more control": lambda x: (
        recur(x, False), recur(x, True), lax.fori_loop(0, 2, lambda i, y: y - i * y.mean(), x),
        lax.cond(x.sum() > 8, lambda: jnp.log(x.sum() - 8) * x, lambda: conv(x, w(3, 4, 4))),
    ),
    "more indexing": lambda x: (
        x.at[1:].add(x[:-1]), x.at[0].set(1.0), x.at[:, 1].mul(2.0), jnp.roll(x, 2, 0),
        x[x[:, 0].argsort()], lax.top_k(x.T, 3), jnp.tile(x, (2, 1)), x.prod(0),
        lax.dynamic_slice_in_dim(x, x[:, 0].argmax(), 3), jnp.zeros((2, 4)).at[labels(x)].add(x),
    ),
    "more of our own": lambda x: (
        rr.causal_conv1d(x, w(3, 4), labels(x), in_gate=x, activation="silu"),
        rr.grouped_conv(x, w(3, 1, 4), feature_group_count=4, padding_mode="reflect"),
        rr.conv_pool(x, w(3, 4, 4), pool_window=3, pool_strides=2, pool_padding="SAME"),
        rr.accelerate(conv)(x, w(3, 1, 4), 2, feature_group_count=4),
    ),
}  # fmt: skip
PICTURES = {
    "convolutions": lambda x: (
        conv(x, w(3, 4, 4, 2), 2), conv(x, w(2, 3, 2, 4), 3, "VALID", feature_group_count=2),
        conv(x, w(3, 3, 4, 2), 1, [(2, 0), (-1, 3)], rhs_dilation=(2, 1)),
        lax.conv_transpose(x[None], w(3, 4, 4, 2), (2, 2), "SAME"),
    ),
    "pools": lambda x: (
        pool(x, "max", 3, 2), pool(x, "min", 2, 2, "VALID"),
        pool(x, "sum", 3, 2) / pool(jnp.ones_like(x), "sum", 3, 2),
    ),
    "grids": lambda x: (
        x.repeat(2, 0), pixel_shuffle(x), x[1:-1, 2:], resized(x, 2, 1, "nearest"),
        resized(x, 2, 1, "linear"), resized(x, 1, 2, "linear"),
    ),
    "flattened": lambda x: (
        attend(x.reshape(-1, 4)).reshape(x.shape), flat_group_norm(x),
        attend(jnp.concatenate([w(1, 4), x.reshape(-1, 4)]))[0],
    ),
    "our own": lambda x: (
        rr.region_conv(x, w(3, 3, 4, 4), labels(x), strides=2, pad_label=0, normalize="count"),
        rr.region_norm(x[None], labels(x)[None], 2, groups=2, activation="silu"),
    ),
    "more of one axis": lambda x: (
        x.mean(0), x * x.max(1, keepdims=True), x.transpose(1, 0, 2), x.reshape(-1, 4),
        conv(x[0], w(3, 4, 4), 2), jnp.einsum("hwc,hwd->cd", x, x),
        jnp.meshgrid(*map(jnp.arange, x.shape[:2])),
    ),
    "more padding": lambda x: [padded(x, mode) for mode in ("constant", "edge", "symmetric")],
    "more remainders": lambda x: [to_multiple(x, mode) for mode in ("edge", "reflect")],
    "more grids": lambda x: (
        windows_attend(x), resized(x, 3, 1, "cubic"), resized(x, 1, 2, "nearest"),
        jax.image.resize(x, (5, 4, 4), "linear"),
    ),
    "more windows": lambda x: (
        conv(x, w(3, 3, 4, 2) * x.mean(), 2),
        conv(padded(x, "constant"), w(3, 3, 4, 2), 2, "VALID"),
        pool(lax.stop_gradient(x), "max", 2, 1, window_dilation=(2, 2, 1)),
        lax.reduce_window(x, 0.0, lax.add, (*x.shape[:2], 1), (1, 1, 1), "VALID"),
    ),
    "more gradients inside": lambda x: (
        inner_grad(lambda y: pool(conv(y, w(3, 3, 4, 4), 2), "max", 3, 2)[1:, ::2], x),
        inner_grad(lambda k: conv(x, k, 2), w(3, 3, 4, 2)),
        inner_grad(lambda k: rr.region_conv(x, k, labels(x), activation="gelu"), w(3, 3, 4, 2)),
    ),
    "more of our own": lambda x: (
        rr.region_pool(x[None], labels(x), pool_window=3, pool_strides=2, pool_padding="SAME"),
        rr.region_conv_transpose(x, w(3, 3, 4, 2), strides=2, bias=w(2), activation="relu"),
        rr.partial_conv(x, w(3, 3, 4, 2), labels(x), strides=2),
        rr.region_reduce(x[None], labels(x)[None], 3, reduction="max"),
        rr.propagate_regions(labels(x), (3, 3), padding="VALID", mixed_label=-1),
    ),
}  # fmt: skip


def names(cases):
    return [name for name in cases if EXHAUSTIVE or not name.startswith("more")]


def check_case(case, sizes):
    scale_and_shift = lambda params, x: case((x + params[1]) * params[0])
    check(scale_and_shift, (1 + w(4), w(1)), sizes if EXHAUSTIVE else sizes[:2])


@pytest.mark.parametrize("name", names(SEQUENCES))
def test_sequences(name):
    check_case(SEQUENCES[name], [(13,), (8,), (22,)])


@pytest.mark.parametrize("name", names(PICTURES))
def test_pictures(name):
    check_case(PICTURES[name], [(9, 6), (6, 11), (7, 7)])


def test_volumes():
    check_case(
        lambda x: jax.nn.standardize(conv(x, w(3, 3, 3, 4, 2), 2), (0, 1, 2)),
        [(3, 4, 5), (4, 3, 4)],
    )
