"""Random networks under per_item have the values and gradients of their separate calls."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.items.separate import attend, check, conv, pool
from tests.support.sampling import EXHAUSTIVE

SEED = int(os.environ.get("RRCONV_SEED", 0))
CASES = int(os.environ.get("RRCONV_CASES", 100 if EXHAUSTIVE else 4))
CHANNELS = 4
ACTIVATIONS = jax.nn.relu, jax.nn.silu, jax.nn.gelu, jax.nn.sigmoid, jax.nn.hard_swish, jnp.tanh


class Network:
    """Each method draws a layer: a function of the parameters and of ``(*spatial, CHANNELS)``."""

    def __init__(self, seed):
        self.rng, self.params = np.random.default_rng(seed), []
        self.rank = self.choose(1, 1, 2, 2, 2, 3)
        self.axes = tuple(range(self.rank))
        changing = self.window, self.window, self.up, self.pool, self.pad, self.crop, self.resize
        self.layers = []
        for _ in range(4):
            self.layers.append(self.choose(self.same, self.choose(*changing))())

    def __call__(self, params, x):
        for layer in self.layers:
            x = layer(params, x)
        return x, x.mean(self.axes)

    def choose(self, *options):
        return options[self.rng.integers(len(options))]

    def param(self, *shape):
        scale = np.prod(shape[:-1]) ** -0.5 if len(shape) > 1 else 0.5
        self.params.append(jnp.asarray(self.rng.normal(0, scale, shape), jnp.float32))
        return len(self.params) - 1

    def pairs(self, least):
        return [tuple(pair) for pair in self.rng.integers(least, 3, (self.rank, 2)).tolist()]

    def same(self):
        """One that keeps the shape."""
        kinds = self.block, self.block, self.norm, self.gate, self.dense, self.positions
        return self.choose(*kinds, self.attention, self.wrapped, self.skip)()

    def ending(self):
        scale, bias, activation = (
            self.param(CHANNELS),
            self.param(CHANNELS),
            self.choose(*ACTIVATIONS),
        )
        adds = self.choose(False, True)

        def end(p, y, x=None):
            y = y * (1 + p[scale]) + p[bias]
            return activation(y + x if adds and x is not None else y)

        return end

    def window(self, stride=None, padding=None):
        groups, taps = self.choose(1, 2, CHANNELS), self.rng.integers(1, 5, self.rank)
        kernel, end = self.param(*taps, CHANNELS // groups, CHANNELS), self.ending()
        geometry = (
            stride or self.choose(1, 2, 2, 3),
            padding or self.choose("SAME", "SAME_LOWER", "VALID", self.pairs(-1)),
        )
        options = {
            "feature_group_count": groups,
            "rhs_dilation": (self.choose(1, 1, 2),) * self.rank,
        }
        return lambda p, x: end(p, conv(x, p[kernel], *geometry, **options), x if stride else None)

    def block(self):
        return self.window(1, "SAME")

    def up(self):
        kernel = self.param(*self.rng.integers(1, 5, self.rank), CHANNELS, CHANNELS)
        geometry, end = ((2,) * self.rank, self.choose("SAME", "VALID")), self.ending()
        return lambda p, x: end(p, lax.conv_transpose(x[None], p[kernel], *geometry)[0])

    def pool(self):
        options = (
            self.choose("max", "min", "sum"),
            self.choose(2, 3),
            self.choose(1, 2),
            self.choose("SAME", "VALID"),
        )
        return lambda p, x: pool(x, *options)

    def pad(self):
        widths, mode = [*self.pairs(0), (0, 0)], self.choose("constant", "edge", "reflect", "wrap")
        return lambda p, x: jnp.pad(x, widths, mode)

    def crop(self):
        at = tuple(slice(a, -b or None, self.choose(1, 1, 2)) for a, b in self.pairs(0))
        return lambda p, x: x[at]

    def resize(self):
        (up, down), method = self.choose((2, 1), (1, 2)), self.choose("nearest", "linear")
        shape = lambda x: (*(n * up // down for n in x.shape[:-1]), CHANNELS)
        return lambda p, x: jax.image.resize(x, shape(x), method)

    def skip(self):
        crops = bool(self.layers) or self.choose(False, True)  # if not, it needs even sizes
        kernel = self.param(*[3] * self.rank, CHANNELS, CHANNELS)

        def layer(p, x):
            y = jnp.tanh(conv(x, p[kernel], 2))
            for axis in self.axes:
                y = y.repeat(2, axis)
            return x + (y[tuple(map(slice, x.shape))] if crops else y)

        return layer

    def norm(self):
        groups, end = self.choose(1, 2, CHANNELS), self.ending()
        axes = (*self.axes, -1)

        def layer(p, x):
            y = x.reshape(*x.shape[:-1], groups, -1)
            y = (y - y.mean(axes, keepdims=True)) * lax.rsqrt(y.var(axes, keepdims=True) + 0.01)
            return end(p, y.reshape(x.shape), x)

        return layer

    def gate(self):
        matrix, reduce = (
            self.param(CHANNELS, CHANNELS),
            self.choose(jnp.mean, jnp.max, jax.nn.logsumexp),
        )
        return lambda p, x: x * jax.nn.sigmoid(reduce(x, self.axes) @ p[matrix])

    def dense(self):
        matrix = self.param(CHANNELS, CHANNELS)
        return lambda p, x: (
            jnp.log(1e-2 + x * x) @ p[matrix] / jnp.sqrt(1 + (x * x).sum(-1, keepdims=True))
        )

    def positions(self):
        table, axis = self.param(512, CHANNELS), self.choose(*self.axes)
        others = tuple(a for a in self.axes if a != axis)
        rows = lambda p, n: p[table][:n] + jnp.arange(n)[:, None] / n
        return lambda p, x: x + jnp.expand_dims(rows(p, x.shape[axis]), others)

    def attention(self):
        matrix = self.param(CHANNELS, CHANNELS)
        return lambda p, x: x + attend(x.reshape(-1, CHANNELS) @ p[matrix]).reshape(x.shape)

    def wrapped(self):
        inner = self.same()
        scan = lambda p, x: lax.scan(lambda y, _: (inner(p, y), None), x, length=2)[0]
        cond = lambda p, x: lax.cond(p[0].sum() > 0, inner, lambda _, y: -y, p, x)
        return self.choose(jax.jit(inner), jax.checkpoint(inner), scan, cond)


@pytest.mark.parametrize("seed", range(SEED, SEED + CASES))
def test_a_random_network_equals_its_separate_calls(seed):
    network = Network(seed)
    sizes = network.rng.integers(2, (0, 24, 10, 5)[network.rank], (2 + EXHAUSTIVE, network.rank))
    with jax.numpy_rank_promotion("allow"):
        check(network, network.params, sizes.tolist(), CHANNELS, tolerance=1e-3)
