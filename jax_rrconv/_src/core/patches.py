"""A dense convolution as a 1x1 one on each window's pixels, which is also known as im2col.

That serves where the windows do not overlap, and in a first layer, whose windows are smaller than
its results.

A pixel whose tap does not count becomes zero, so the product needs no labels. That is exact unless
the zero meets a weight or a cotangent that is not finite, so then the call goes to the kernels that
skip taps.
"""

import dataclasses
import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive

from jax_rrconv._src.core.epilogue import zero_padding
from jax_rrconv._src.core.primitives import bind
from jax_rrconv._src.core.roles import LABELS
from jax_rrconv._src.core.slices import SHORT_WINDOW, pad_axes, strided_slice
from jax_rrconv._src.core.spec import Arrays, Op, Spec, accumulator, channels
from jax_rrconv._src.core.window import Window

_ALIGNMENT = 8  # matrix kernels load this many channels at a time


def _is_inside(window: Window) -> bool:
    """Whether no tap reads the padding."""
    w = window
    axes = zip(w.padding, w.out_shape, w.strides, w.extent, w.in_shape, strict=True)
    return all(low == 0 and (n - 1) * step + span <= size for (low, _), n, step, span, size in axes)


def _tiles(window: Window) -> bool:
    return window.shape == window.strides == window.extent and _is_inside(window)


def has_patches(op: Op, arrays: Arrays, platform: str) -> bool:
    window, (ins, groups, outs) = op.spec.window, channels(arrays)
    is_first = window.taps * ins <= min(outs, SHORT_WINDOW) and not window.modes
    may_overlap = is_first and ("regions" in arrays or _is_inside(window))
    # `_unrounded_input_grad` is priced by its bytes alone, which only a GPU's tensor cores allow.
    may_overlap &= platform == "cuda" or op.results != ("dx",)
    return window.taps > 1 and groups == 1 and (may_overlap or _tiles(window))


def _aligned(array: jax.Array, axis: int) -> jax.Array:
    extra = -array.shape[axis] % _ALIGNMENT
    return jnp.pad(array, [(0, extra * (i == array.ndim + axis)) for i in range(array.ndim)])


def _by_window(window: Window, x: jax.Array) -> jax.Array:
    """From ``(*batch, *pixels, 1, channels)`` to ``(*batch, *outputs, taps, channels)``."""
    first = x.ndim - 2 - window.rank
    if not _tiles(window):
        x = pad_axes(x, first, [(*pair, 0) for pair in window.padding])
        starts = np.array(list(np.ndindex(window.shape))) * window.dilation
        taps = [strided_slice(x, first, at, window.out_shape, window.strides) for at in starts]
        return jnp.concatenate(taps, -2)
    pairs = list(zip(window.out_shape, window.shape, strict=True))
    x = lax.slice(x, [0] * x.ndim, (*x.shape[:first], *map(math.prod, pairs), *x.shape[-2:]))
    x = x.reshape(*x.shape[:first], *sum(pairs, ()), x.shape[-1])
    x = jnp.moveaxis(x, range(first + 1, x.ndim - 1, 2), range(first + window.rank, x.ndim - 1))
    return lax.collapse(x, first + window.rank, -1)


def _fold_pixels(window: Window, counts: jax.Array | None, x: jax.Array) -> jax.Array:
    x = _by_window(window, x)
    x = x if counts is None else jnp.where(counts, x, 0)
    return _aligned(x.reshape(*x.shape[:-2], 1, window.taps * x.shape[-1]), -1)


def _fold_taps(window: Window, kernel: jax.Array) -> jax.Array:
    batch, (ins, _, outs) = kernel.shape[: -3 - window.rank], kernel.shape[-3:]
    return _aligned(kernel.reshape(*batch, *[1] * window.rank, window.taps * ins, 1, outs), -3)


def _unrounded_input_grad(spec: Spec, arrays: Arrays) -> jax.Array:
    """Of a 1x1 call. Overlapping windows add these up, and a half type must round only once."""
    dy, kernel, rank = arrays["dy"][..., 0, :], arrays["kernel"][..., 0, :], spec.window.rank
    wide, precision = accumulator(dy.dtype), spec.precision if dy.dtype.itemsize > 2 else "default"
    rows = lax.collapse(dy, -1 - rank, -1).astype(wide)
    weights = lax.collapse(kernel, -2 - rank, -1).astype(wide)
    dx = jnp.matmul(rows, weights.mT, precision=precision)  # TF32 holds half types exactly
    return zero_padding(spec, arrays, dx.reshape(*dx.shape[:-2], *spec.window.out_shape, 1, -1))


class _Product:
    """The 1x1 call. ``counts`` says for each window which taps count, and is None if all do."""

    def __init__(
        self, primitive: Primitive, op: Op, arrays: Arrays, counts: jax.Array | None
    ) -> None:
        self._primitive, self._op, self._arrays = primitive, op, arrays
        window = op.spec.window
        self._folds = {
            "x": partial(_fold_pixels, window, counts),
            "kernel": partial(_fold_taps, window),
        }
        # Outside any branch, XLA shares these between the calls of a training step.
        self._operands = {
            role: self._folds[role](a) if role in self._folds else a
            for role, a in arrays.items()
            if role not in LABELS
        }

    def __call__(self, knows_padding: bool) -> list[jax.Array]:
        op, arrays, operands = self._op, self._arrays, dict(self._operands)
        window, ones = op.spec.window, (1,) * op.spec.window.rank
        spec = dataclasses.replace(
            op.spec,
            window=Window(window.out_shape, ones, ones, ones, ((0, 0),) * window.rank),
            pad_label=op.spec.pad_label if knows_padding else None,
            replaces_lax=False,
        )
        if spec.pad_label is not None:
            operands |= {role: arrays["out_regions"] for role in LABELS if role in arrays}
        if op.results == ("dx",) and not _tiles(window):
            result = _unrounded_input_grad(spec, operands)
        else:
            (result,) = bind(self._primitive, spec, operands, op.results, op.kept)
        # Only the labels may have had a batch axis.
        ((role, shape),) = op.result_shapes(arrays).items()
        own = -spec.role_rank(role)
        result = jnp.broadcast_to(result, shape[:own] + result.shape[own:])
        if role != "y":
            like = jax.typeof(result).update(shape=shape)
            (result,) = jax.linear_transpose(self._folds[role[1:]], like)(result)
        return [result.astype(op.result_dtype(role, arrays))]


def _spoils_a_sum(rank: int, dy: jax.Array, is_live: jax.Array, counts: jax.Array) -> jax.Array:
    """Whether a zero may make NaN of a weight's gradient that would not be NaN without it."""
    is_whole, pixels = counts.all(-2, keepdims=True), tuple(range(-2 - rank, -2))
    meets_zero = (is_live & ~is_whole & ~jnp.isfinite(dy)).any(pixels)
    # A NaN in a whole window's cotangent rightly reaches all the weights of its channel.
    return (meets_zero & ~(is_whole & jnp.isnan(dy)).any(pixels)).any()


def on_patches(primitive: Primitive, op: Op, arrays: Arrays) -> list[jax.Array]:
    """For the three plain primitives."""
    spec, window = op.spec, op.spec.window
    if "regions" not in arrays or (spec.whole_windows and _is_inside(window)):
        return _Product(primitive, op, arrays, None)(knows_padding=True)
    labels, out_labels = (arrays[role][..., None, None] for role in LABELS)
    is_live = jnp.bool(True) if spec.pad_label is None else out_labels != spec.pad_label
    counts = is_live & (_by_window(window, labels) == out_labels)
    if not _is_inside(window):
        counts &= _by_window(window, jnp.ones_like(labels, bool))
    product = _Product(primitive, op, arrays, counts)
    if op.results == ("dx",):  # whose zeros come after the product
        return product(knows_padding=False)
    native = dataclasses.replace(spec, implementation="native")
    skipping = partial(bind, primitive, native, arrays, op.results, op.kept)
    if op.results == ("y",):
        is_spoilt = ~jnp.isfinite(arrays["kernel"]).all()
        return lax.cond(is_spoilt, skipping, partial(product, knows_padding=op.has_epilogue))

    def with_care() -> list[jax.Array]:
        is_spoilt = _spoils_a_sum(window.rank, arrays["dy"], is_live, counts)
        return lax.cond(is_spoilt, skipping, partial(product, knows_padding=True))

    # A sum that is not NaN is right, and looking at the sums is quicker than looking at dy.
    hasty = product(knows_padding=False)
    return lax.cond(jnp.isnan(hasty[0]).any(), with_care, lambda: hasty)
