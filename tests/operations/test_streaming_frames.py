"""Streams with strides, transposes, frames and a repeated first frame equal their one call."""

import os
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_rrconv as rr

ROWS, STEPS = 2, 4


def run(chunks, window, **options):
    """On chunks of one channel, under a kernel of ones."""
    geometry = {name: options[name] for name in options.keys() & {"strides", "transpose"}}
    state, outputs = rr.CausalState.empty((), window, 1, **geometry), []
    for chunk in chunks:
        x, kernel = np.float32(chunk)[:, None], np.ones((window, 1, 1), np.float32)
        y, state = rr.causal_conv_step(state, x, kernel, **options)
        outputs.append(y[:, 0].tolist())
    return outputs


def test_known_values():
    assert run([[1], [2], [4]], 4, strides=2, transpose=True) == [[1, 1], [3, 3], [6, 6]]
    assert run([[1, 2], [], [4, 8, 16, 32]], 4, strides=2) == [[3], [], [15, 60]]
    assert run([[], [1], [2, 4]], 3, padding_mode="edge") == [[], [3], [4, 7]]
    assert run([[1, 2, 4], []], 2, strides=3) == [[6], []]


class Problem:
    """Random geometry, with rows that advance by different amounts and are reset on the way."""

    def __init__(self, seed):
        self.rng = rng = np.random.default_rng(seed)
        draw = lambda high: tuple(rng.integers(1, high + 1, self.rank).tolist())
        self.rank, self.transpose = 1 + seed % 3, seed % 2 == 1
        self.window, self.strides, self.dilation = draw(5 - self.rank // 2 * 2), draw(3), draw(2)
        self.frame, self.mode = draw(5)[1:], rng.choice(["zeros", "edge"]).item()
        self.labelled_by = rng.choice(["regions", "regions", "positions", None])
        self.groups, self.pad_label = rng.choice([1, 2]).item(), rng.choice([-1, None])
        self.unit_in, self.unit_out = (self.strides[0], 1)[:: -1 if self.transpose else 1]
        self.extent = (self.window[0] - 1) * self.dilation[0] + 1
        self.lengths = self.unit_in * rng.integers(4, size=(STEPS, ROWS))
        self.lengths[0, 0] = self.lengths[-1] = self.unit_in  # so that no stream is empty
        self.reset = np.arange(STEPS)[:, None] == [2, -1]
        self.shape = (STEPS, ROWS, 3 * self.unit_in, *self.frame)
        self.labels = rng.integers(
            -1, 2, self.shape[: 3 if self.labelled_by == "positions" else None]
        )
        self.options = {
            "strides": self.strides,
            "kernel_dilation": self.dilation,
            "feature_group_count": self.groups,
            "activation": "relu",
        }

    def values(self, *shape):
        return np.float32(self.rng.integers(-3, 4, shape))

    def streamed(self, x, kernel, bias):
        geometry = {"strides": self.strides, "kernel_dilation": self.dilation}
        state = rr.CausalState.empty(
            ROWS, self.window, 2, frame_shape=self.frame, transpose=self.transpose, **geometry
        )
        options = self.options | {"transpose": self.transpose, "padding_mode": self.mode}

        def step(state, inputs):
            chunk, labels, lengths, reset = inputs
            given = (
                {self.labelled_by: labels, "pad_label": self.pad_label} if self.labelled_by else {}
            )
            return rr.causal_conv_step(
                state, chunk, kernel, bias=bias, lengths=lengths, reset=reset, **given, **options
            )[::-1]

        is_past_end = np.arange(self.shape[2]) >= self.lengths[..., None]
        x = jnp.where(np.expand_dims(is_past_end, tuple(range(3, x.ndim))), np.nan, x)
        return jax.lax.scan(step, state, (x, self.labels, self.lengths, self.reset))[1]

    def one_call(self, x, kernel, bias, labels):
        options = self.options | {"bias": bias, "implementation": "xla"}
        if self.labelled_by == "positions":
            labels = np.where(labels < 0, -1, (labels == 0).cumsum())
            labels = np.broadcast_to(labels.reshape(-1, *[1] * len(self.frame)), x.shape[:-1])
        if self.labelled_by:
            options["pad_label"] = -1 if self.labelled_by == "positions" else self.pad_label
        else:
            labels = np.zeros(x.shape[:-1], int)
        extents = (np.array(self.window) - 1) * self.dilation + 1
        if not self.transpose:
            same = jax.lax.padtype_to_pads(self.frame, extents[1:], self.strides[1:], "SAME")
            padding = [(self.extent - self.strides[0], 0), *same]
            modes = [self.mode] + ["zeros"] * len(self.frame)
            return rr.region_conv(x, kernel, labels, padding=padding, padding_mode=modes, **options)
        copies = self.extent * (self.mode == "edge")
        first = np.maximum(np.arange(-copies, len(x)), 0)
        x, labels = x[first], labels[first]
        outs = labels
        for axis, stride in enumerate(self.strides):
            outs = outs.repeat(stride, axis)
        # These numbers give the first length * stride outputs of VALID, and SAME as lax has it.
        lows = [
            e - 1 if s >= e else -(-(e + s - 2) // 2)
            for e, s in zip(extents, self.strides, strict=True)
        ]
        lows[0] = self.extent - 1
        padding = [
            (low, e + s - 2 - low) for low, e, s in zip(lows, extents, self.strides, strict=True)
        ]
        y = rr.region_conv_transpose(x, kernel, labels, outs, padding=padding, **options)
        return y[copies * self.unit_out :]

    def by_streams(self, x, kernel, bias):
        y = jnp.zeros(jax.eval_shape(self.streamed, x, kernel, bias).shape)
        counts = self.lengths, self.lengths // self.unit_in * self.unit_out
        for row, steps in (0, range(2)), (0, range(2, STEPS)), (1, range(STEPS)):
            places = [[(s, row, i) for s in steps for i in range(n[s, row])] for n in counts]
            ins, outs = (tuple(np.array(each).T) for each in places)
            y = y.at[outs].set(self.one_call(x[ins], kernel, bias, self.labels[ins]))
        return y


@pytest.mark.parametrize("seed", range(int(os.environ.get("RRCONV_CASES", 6))))
def test_random_streams_have_the_values_and_gradients_of_one_call(seed):
    p = Problem(seed)
    operands = p.values(*p.shape, 2), p.values(*p.window, 2 // p.groups, 2), p.values(2)

    def results(conv, *operands):
        y, pull = jax.vjp(conv, *operands)
        return y, pull(y + 1)

    both = (jax.jit(partial(results, conv))(*operands) for conv in (p.streamed, p.by_streams))
    jax.tree.map(np.testing.assert_array_equal, *both)


LAYERS = {
    "codec": ("GroupedConv", (4,), {"strides": 2, "padding": [(2, 0)]}),
    "flax-causal": (
        "RegionConv",
        (3,),
        {"strides": 2, "padding": "CAUSAL", "padding_mode": "edge"},
    ),
    "pointwise": ("GroupedConv", (1,), {}),
    "video": (
        "GroupedConv",
        (3, 3),
        {"strides": (1, 2), "padding": [(2, 0), (1, 1)], "padding_mode": "edge"},
    ),
    "decoder": (
        "RegionConvTranspose",
        (4, 3),
        {"strides": 2, "padding": "VALID", "transpose_kernel": True},
    ),
}


@pytest.mark.parametrize("api", ["nnx", "linen"])
@pytest.mark.parametrize(("name", "window", "options"), LAYERS.values(), ids=LAYERS)
def test_a_layer_continues_its_own_call(api, name, window, options):
    flax = pytest.importorskip(f"flax.{api}", exc_type=ImportError)
    cls = getattr(pytest.importorskip(f"jax_rrconv.{api}"), name)
    x = np.random.default_rng(0).random((2, 8, *[6] * (len(window) - 1), 3), np.float32)
    options = options | {"precision": "highest"}
    if api == "nnx":
        layer = cls(3, 5, window, rngs=flax.Rngs(0), **options)
    else:
        layer = cls(5, window, **options)
        layer = layer.bind(layer.init(jax.random.key(0), x))
    first, state = layer.step(layer.empty_state(x.shape), x[:, :2])
    y = jnp.concatenate([first, layer.step(state, x[:, 2:])[0]], 1)
    assert y.shape[1] == {"RegionConvTranspose": 16}.get(name, layer(x).shape[1])
    np.testing.assert_allclose(y, layer(x)[:, : y.shape[1]], atol=1e-5)


@pytest.mark.parametrize(
    ("length", "options", "message"),
    [
        (3, {}, "x has 3 frames, which must be a multiple of the stride, 2"),
        (4, {"lengths": 1}, "lengths must be multiples of the stride, 2"),
        (4, {"padding": "SAME"}, r"cannot stream.*'CAUSAL' or \(2, 0\)"),
        (4, {"padding": "CAUSAL"}, r"state holds values of shape \(2, 1\).* need \(3, 1\)"),
        (4, {"padding_mode": "wrap"}, "only 'zeros' or 'edge'"),
        (4, {"transpose": True, "padding": "SAME"}, r"cannot stream.*'VALID' or \(3, 1\)"),
        (4, {"transpose": True, "normalize": "count"}, "must be None with transpose=True"),
        (4, {"transpose_kernel": True}, "needs transpose=True"),
    ],
)
def test_errors(length, options, message):
    state = rr.CausalState.empty((), 4, 1, strides=2)
    x, kernel = jnp.ones((length, 1)), jnp.ones((4, 1, 1))
    with pytest.raises(ValueError, match=f"causal_conv_step: .*{message}"):
        rr.causal_conv_step(state, x, kernel, strides=2, **options)


def test_a_frame_shape_must_fit_the_window():
    assert rr.CausalState.empty(2, 3, 4, frame_shape=(5, 6)).values.shape == (2, 2, 5, 6, 4)
    with pytest.raises(ValueError, match=r"frame_shape=\(\) must have a size for each axis"):
        rr.CausalState.empty(2, (3, 3), 4)
