"""A convolution whose windows do not overlap, as a 1x1 one on each window's pixels.

A pixel whose tap does not count becomes zero. That is exact unless the zero meets a weight or a
cotangent that is not finite, so then the call goes to the kernels that skip taps.
"""

import dataclasses
import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive

from jax_rrconv._src.core.primitives import bind
from jax_rrconv._src.core.roles import LABELS
from jax_rrconv._src.core.spec import Arrays, Op, Spec, channels
from jax_rrconv._src.core.window import Window

_ALIGNMENT = 8  # matrix kernels load this many channels at a time


def has_patches(spec: Spec, arrays: Arrays) -> bool:
    w = spec.window
    axes = zip(w.padding, w.out_shape, w.shape, w.in_shape, strict=True)
    is_inside = all(low == 0 and 0 < count * taps <= size for (low, _), count, taps, size in axes)
    return (
        w.taps > 1 and w.shape == w.strides == w.extent and is_inside and channels(arrays)[1] == 1
    )


def _aligned(array: jax.Array, axis: int) -> jax.Array:
    extra = -array.shape[axis] % _ALIGNMENT
    return jnp.pad(array, [(0, extra * (i == array.ndim + axis)) for i in range(array.ndim)])


def _by_window(window: Window, x: jax.Array) -> jax.Array:
    """From ``(*batch, *pixels, 1, channels)`` to ``(*batch, *outputs, taps, channels)``."""
    first = x.ndim - 2 - window.rank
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


def _pointwise(
    primitive: Primitive, op: Op, arrays: Arrays, counts: jax.Array | None
) -> list[jax.Array]:
    window, ones = op.spec.window, (1,) * op.spec.window.rank
    folds = {"x": partial(_fold_pixels, window, counts), "kernel": partial(_fold_taps, window)}
    operands = {role: folds[role](a) if role in folds else a for role, a in arrays.items()}
    if op.spec.pad_label is None:
        operands = {role: a for role, a in operands.items() if role not in LABELS}
    elif "regions" in arrays:
        operands["regions"] = arrays["out_regions"]
    pointwise = Window(window.out_shape, ones, ones, ones, ((0, 0),) * window.rank)
    spec = dataclasses.replace(op.spec, window=pointwise, replaces_lax=False)
    (result,) = bind(primitive, spec, operands, op.results, op.kept)
    if op.results == ("y",):
        return [result]
    ((role, shape),) = op.result_shapes(arrays).items()
    unfold = jax.linear_transpose(folds[role[1:]], jax.typeof(result).update(shape=shape))
    return list(unfold(result))


def _spoils_a_sum(spec: Spec, arrays: Arrays, counts: jax.Array) -> jax.Array:
    """Whether a zero may make NaN of a sum that would not be NaN without it."""
    labels = arrays["out_regions"][..., None, None]
    is_live = jnp.bool(True) if spec.pad_label is None else labels != spec.pad_label
    is_whole = counts.all(-2, keepdims=True)
    if "kernel" in arrays:
        return (is_live & ~is_whole).any() & ~jnp.isfinite(arrays["kernel"]).all()
    # A NaN in a whole window's cotangent rightly reaches all the weights of its channel.
    dy, pixels = arrays["dy"], tuple(range(-2 - spec.window.rank, -2))
    meets_zero = (is_live & ~is_whole & ~jnp.isfinite(dy)).any(pixels)
    return (meets_zero & ~(is_live & is_whole & jnp.isnan(dy)).any(pixels)).any()


def on_patches(primitive: Primitive, op: Op, arrays: Arrays) -> list[jax.Array]:
    """For the three plain primitives."""
    if "regions" not in arrays or op.spec.whole_windows:
        return _pointwise(primitive, op, arrays, None)
    labels, out_labels = (arrays[role][..., None, None] for role in LABELS)
    counts = _by_window(op.spec.window, labels) == out_labels
    with_zeros = partial(_pointwise, primitive, op, arrays, counts)
    if op.results == ("dx",):  # whose zeros come after the product
        return with_zeros()
    native = dataclasses.replace(op.spec, implementation="native")
    skipping = partial(bind, primitive, native, arrays, op.results, op.kept)
    return lax.cond(_spoils_a_sum(op.spec, arrays, counts), skipping, with_zeros)
