"""A convolution whose windows do not overlap, as a 1x1 one on each window's pixels."""

import dataclasses
import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive

from jax_rrconv._src.core.primitives import bind
from jax_rrconv._src.core.spec import Arrays, Op, Spec, channels
from jax_rrconv._src.core.window import Window

_ALIGNMENT = 8  # matrix kernels load this many channels at a time


def has_patches(spec: Spec, arrays: Arrays) -> bool:
    """No tap may be skipped: a zero in its place would meet a weight that is not finite."""
    w = spec.window
    axes = zip(w.padding, w.out_shape, w.shape, w.in_shape, strict=True)
    is_inside = all(low == 0 and 0 < count * taps <= size for (low, _), count, taps, size in axes)
    is_tiling = w.taps > 1 and w.shape == w.strides == w.extent and is_inside
    skips_taps = "regions" in arrays and not spec.whole_windows
    return is_tiling and channels(arrays)[1] == 1 and not skips_taps


def _aligned(array: jax.Array, axis: int) -> jax.Array:
    extra = -array.shape[axis] % _ALIGNMENT
    return jnp.pad(array, [(0, extra * (i == array.ndim + axis)) for i in range(array.ndim)])


def _fold_pixels(window: Window, x: jax.Array) -> jax.Array:
    first = x.ndim - 2 - window.rank
    pairs = list(zip(window.out_shape, window.shape, strict=True))
    x = lax.slice(x, [0] * x.ndim, (*x.shape[:first], *map(math.prod, pairs), *x.shape[-2:]))
    x = x.reshape(*x.shape[:first], *sum(pairs, ()), x.shape[-1])
    x = jnp.moveaxis(x, range(first + 1, x.ndim - 1, 2), range(first + window.rank, x.ndim - 1))
    return _aligned(x.reshape(*x.shape[: first + window.rank], 1, window.taps * x.shape[-1]), -1)


def _fold_taps(window: Window, kernel: jax.Array) -> jax.Array:
    batch, (ins, _, outs) = kernel.shape[: -3 - window.rank], kernel.shape[-3:]
    return _aligned(kernel.reshape(*batch, *[1] * window.rank, window.taps * ins, 1, outs), -3)


def on_patches(primitive: Primitive, op: Op, arrays: Arrays) -> list[jax.Array]:
    """For the three plain primitives."""
    window, ones = op.spec.window, (1,) * op.spec.window.rank
    folds = {"x": partial(_fold_pixels, window), "kernel": partial(_fold_taps, window)}
    operands = {role: folds[role](a) if role in folds else a for role, a in arrays.items()}
    if "regions" in arrays:
        operands["regions"] = arrays["out_regions"]
    pointwise = Window(window.out_shape, ones, ones, ones, ((0, 0),) * window.rank)
    spec = dataclasses.replace(op.spec, window=pointwise, replaces_lax=False)
    (result,) = bind(primitive, spec, operands, op.results, op.kept)
    if op.results == ("y",):
        return [result]
    ((role, shape),) = op.result_shapes(arrays).items()
    unfold = jax.linear_transpose(folds[role[1:]], jax.typeof(result).update(shape=shape))
    return list(unfold(result))
