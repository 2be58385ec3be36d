"""Convolution as a sum of shifted slices, one for each tap, with any number of batch axes.

A short window is written out with static slices, as one would by hand: XLA fuses them into one pass
and splits them over devices by itself. A long one is a loop, so that the size of the program and
its temporary memory do not grow with the window. Where the result is as large as the source, a tap
can also multiply first and shift its products, which needs no padded copy of the source. With few
results a pixel, one matrix product gives those of all taps, in a *plane* for each.
"""

import dataclasses
import functools
import itertools
import string
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_rrconv._src.core.epilogue import keep_pixels
from jax_rrconv._src.core.roles import LABELS
from jax_rrconv._src.core.slices import Index, pad_axes, strided_slice
from jax_rrconv._src.core.spec import (
    Arrays,
    Direction,
    Shape,
    Spec,
    accumulator,
    channels,
    value_dtype,
)

Form = Literal["taps", "loop", "products", "planes"]

# Taps of a loop that XLA may fuse into one pass over memory.
_UNROLL = 9


class _Mask(NamedTuple):
    """Where one tap counts, on the destination's grid."""

    allowed: jax.Array | None
    source_labels: jax.Array | None
    labels: jax.Array | None

    def counts(self) -> jax.Array | None:
        if self.source_labels is None or self.labels is None:
            return self.allowed
        equal = lax.eq(self.source_labels, self.labels)
        return equal if self.allowed is None else self.allowed & equal

    def __call__(self, values: jax.Array) -> jax.Array:
        counts = self.counts()
        return values if counts is None else keep_pixels(counts, values)


@dataclasses.dataclass(frozen=True)
class _Taps:
    """For each tap, the source values that it brings to each destination, and which ones count."""

    source: jax.Array  # padded, in the accumulator's type
    present: jax.Array | None  # false in the padding
    source_labels: jax.Array | None
    labels: jax.Array | None
    live: jax.Array | None  # false under the pad label
    shape: Shape  # the destination's
    strides: Shape
    indices: np.ndarray  # (taps, rank): each tap's place in the window
    starts: np.ndarray  # and that of its first source
    offsets: np.ndarray  # the same in the source without its padding

    @property
    def batch_rank(self) -> int:
        return self.source.ndim - 2 - len(self.shape)

    @staticmethod
    def of(spec: Spec, arrays: Arrays, transposed: bool) -> "_Taps":
        window = spec.window
        indices = np.indices(window.shape).reshape(window.rank, -1).T
        offsets = indices * window.dilation - [low for low, _ in window.padding]
        roles, ones = ["regions", "out_regions"], (1,) * window.rank
        if transposed:
            # Spread the cotangent out by the stride, and run the window over it backwards.
            source, shape, strides, spread = arrays["dy"], window.in_shape, ones, window.strides
            offsets, roles = -offsets, roles[::-1]
        else:
            source, shape, strides, spread = arrays["x"], window.out_shape, window.strides, ones
        spatial = slice(source.ndim - 2 - window.rank, source.ndim - 2)
        sizes = (np.array(source.shape[spatial]) - 1) * spread + 1
        spans = (np.array(shape) - 1) * strides + 1
        # Taps that read padding alone all read the nearest, so memory does not grow with dilation.
        offsets = offsets.clip(-spans, sizes)
        first, last = offsets.min(0), offsets.max(0)
        widths = np.stack([-first, last + spans - sizes, np.subtract(spread, 1)], 1)
        pad = lambda array, fill=0: pad_axes(array, spatial.start, widths.tolist(), fill)

        source_labels, labels = (arrays.get(role) for role in roles)
        live = present = None
        if labels is not None and spec.pad_label is not None:
            # The padding gets the pad label, which no live destination has.
            live = labels != spec.pad_label
        elif (widths > 0).any():
            present = pad(jnp.ones((1,) * spatial.start + source.shape[spatial], bool))
        return _Taps(
            pad(source).astype(accumulator(source.dtype)),
            present,
            None if source_labels is None else pad(source_labels, spec.pad_label or 0),
            labels,
            live,
            shape,
            strides,
            indices.astype(np.int32),
            (offsets - first).astype(np.int32),
            offsets,
        )

    def at(self, start: Index) -> tuple[jax.Array, _Mask]:
        def shift(array: jax.Array) -> jax.Array:
            return strided_slice(array, self.batch_rank, start, self.shape, self.strides)

        present, labels = jax.tree.map(shift, (self.present, self.source_labels))
        return shift(self.source), _Mask(
            self.live if present is None else present, labels, self.labels
        )

    def weights(self, kernel: jax.Array, index: Index) -> jax.Array:
        ones = (1,) * len(self.shape)
        return strided_slice(kernel, self.batch_rank, index, ones, ones)


def _multiply(precision: Any, values: jax.Array, weights: jax.Array) -> jax.Array:
    if values.shape[-1] == 1:
        return lax.mul(values, weights)
    axes = string.ascii_uppercase[: weights.ndim - 3]
    return jnp.einsum(f"{axes}gi,{axes}igo->{axes}go", values, weights, precision=precision)


# A tap's arithmetic is jitted, so that it is traced once and a program holds it once.
@jax.jit(static_argnums=0)
def _tap_product(precision: Any, values: jax.Array, mask: _Mask, weights: jax.Array) -> jax.Array:
    return mask(_multiply(precision, values, weights))


@jax.jit(static_argnums=(0, 1))
def _tap_gradient(
    precision: Any, kept: tuple[bool, ...], x: jax.Array, mask: _Mask, dy: jax.Array
) -> jax.Array:
    """``(*kept batch axes, 1, in_per_group, groups, out_per_group)``."""
    axes = string.ascii_uppercase[: x.ndim - 2]
    own = "".join(itertools.compress(axes, kept))
    if x.shape[-1] == 1:
        summed = [i for i, letter in enumerate(axes) if letter not in own]
        return jnp.expand_dims(mask(lax.mul(x, dy)).sum(summed), (-4, -3))
    # Both factors are masked: 0 * NaN would leak.
    sums = jnp.einsum(f"{axes}gi,{axes}go->{own}igo", mask(x), mask(dy), precision=precision)
    return jnp.expand_dims(sums, -4)


def _gather(spec: Spec, taps: _Taps, kernel: jax.Array, loops: bool) -> jax.Array:
    def term(index: Index, start: Index) -> jax.Array:
        return _tap_product(spec.precision, *taps.at(start), taps.weights(kernel, index))

    first, rest = term(taps.indices[0], taps.starts[0]), (taps.indices[1:], taps.starts[1:])
    if loops:
        step = lambda total, tap: (total + term(*tap), None)
        return lax.scan(step, first, rest, unroll=_UNROLL)[0]
    return sum(map(term, *rest), first)


def _shift_products(spec: Spec, taps: _Taps, source: jax.Array, kernel: jax.Array) -> jax.Array:
    """A shift fills in zeros after the multiplication, so the padding needs no mask."""
    source = source.astype(taps.source.dtype)

    def term(index: Index, start: Index, offsets: np.ndarray) -> jax.Array:
        products = _multiply(spec.precision, source, taps.weights(kernel, index))
        shifted = pad_axes(products, taps.batch_rank, [(-n, n, 0) for n in offsets.tolist()])
        return taps.at(start)[1]._replace(allowed=taps.live)(shifted)

    return functools.reduce(jnp.add, map(term, taps.indices, taps.starts, taps.offsets))


def _shift_planes(spec: Spec, taps: _Taps, source: jax.Array, kernel: jax.Array) -> jax.Array:
    """Pixels are the planes' last axes, so that neighbouring threads read neighbouring products."""
    batch, pixels = string.ascii_uppercase[: taps.batch_rank], "xyz"[: len(taps.shape)]
    planes = jnp.einsum(
        f"{batch}tigo,{batch}{pixels}gi->tgo{batch}{pixels}",
        lax.collapse(kernel, taps.batch_rank, -3),
        source,
        precision=spec.precision,
        preferred_element_type=taps.source.dtype,
    )

    def term(plane: jax.Array, start: Index, offsets: np.ndarray) -> jax.Array:
        shifted = pad_axes(plane, 2 + taps.batch_rank, [(-n, n, 0) for n in offsets.tolist()])
        counts = taps.at(start)[1]._replace(allowed=taps.live).counts()
        return shifted if counts is None else jnp.where(counts[None, None], shifted, 0)

    # Without the barriers XLA would choose other orders of the axes.
    planes = lax.optimization_barrier(planes)
    sums = functools.reduce(jnp.add, map(term, planes, taps.starts, taps.offsets))
    sums = sums if sums.shape[:2] == (1, 1) else lax.optimization_barrier(sums)
    return jnp.moveaxis(sums, (0, 1), (-2, -1))


def _kernel_grad(
    spec: Spec, taps: _Taps, dy: jax.Array, kept: tuple[bool, ...], loops: bool
) -> jax.Array:
    dy = dy.astype(taps.source.dtype)
    term = lambda start: _tap_gradient(spec.precision, kept, *taps.at(start), dy)
    if loops:
        sums = jnp.moveaxis(lax.map(term, jnp.asarray(taps.starts)), 0, -5)
    else:
        sums = jnp.concatenate([term(start) for start in taps.starts], -4)
    sizes = iter(sums.shape)
    batch = [next(sizes) if keep else 1 for keep in kept]
    return sums.reshape(*batch, *spec.window.shape, *sums.shape[-3:])


@jax.jit(static_argnums=(0, 1, 3, 4))
def _sums(
    direction: Direction, spec: Spec, arrays: Arrays, kept: tuple[bool, ...] | None, form: Form
) -> jax.Array:
    taps = _Taps.of(spec, arrays, transposed=direction == "input_grad")
    if direction == "kernel_grad":
        assert kept is not None
        return _kernel_grad(spec, taps, arrays["dy"], kept, loops=form == "loop")
    # (*batch, *window, source channels if several, groups, destination channels)
    kernel = arrays["kernel"] if direction == "forward" else arrays["kernel"].swapaxes(-1, -3)
    source = arrays["x" if direction == "forward" else "dy"]
    if form == "planes":
        return _shift_planes(spec, taps, source, kernel)
    kernel = kernel.astype(taps.source.dtype)
    kernel = kernel.squeeze(-3) if kernel.shape[-3] == 1 else kernel
    if form == "products":
        return _shift_products(spec, taps, source, kernel)
    return _gather(spec, taps, kernel, loops=form == "loop")


def by_taps(
    direction: Direction, spec: Spec, arrays: Arrays, kept: tuple[bool, ...] | None, form: Form
) -> jax.Array:
    """The sums, in the accumulator's type. They may lack a batch axis that no factor has."""
    factors = {role: arrays[role] for role in ("x", "kernel", "dy", *LABELS) if role in arrays}
    if channels(arrays)[0] == 1 and value_dtype(arrays) == jnp.float32:
        # A channel multiplier's input gradient is a matrix product, but keeps float32 accuracy.
        spec = dataclasses.replace(spec, precision=(lax.Precision.HIGHEST,) * 2)
    return _sums(direction, spec.linear(), factors, kept, form)
