"""The XLA path: the three plain primitives in ordinary JAX operations, for any platform.

Arrays arrive with two batch axes, sets and images. The window is a loop over taps, so the size of
the program and its temporary memory do not grow with the window.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_rrconv._src.backends.xla_int8 import PRODUCTS_THAT_WRAP, requantize
from jax_rrconv._src.core.epilogue import epilogue
from jax_rrconv._src.core.spec import (
    Arrays,
    Direction,
    Spec,
    accumulator,
    channels,
    is_quantized,
    value_dtype,
)

# The loop over taps, XLA's own convolution, or one matrix product.
Method = Literal["taps", "conv", "dot"]

# Taps that XLA may fuse into one pass over memory.
_UNROLL = 9


@dataclasses.dataclass(frozen=True)
class _Taps:
    """For each tap, the source values that it brings to each destination, and which ones count."""

    source: jax.Array
    present: jax.Array
    source_labels: jax.Array | None
    labels: jax.Array | None
    pad_label: int | None
    shape: tuple[int, ...]  # the destination's
    strides: tuple[int, ...]
    starts: np.ndarray  # (taps, rank)

    @staticmethod
    def of(spec: Spec, arrays: Arrays, transposed: bool) -> "_Taps":
        window = spec.window
        taps = np.indices(window.shape).reshape(window.rank, -1).T
        offsets = taps * window.dilation - [low for low, _ in window.padding]
        roles, ones = ["regions", "out_regions"], (1,) * window.rank
        if transposed:
            # Spread the cotangent out by the stride, and run the window over it backwards.
            source, shape, strides, spread = arrays["dy"], window.in_shape, ones, window.strides
            offsets, roles = -offsets, roles[::-1]
        else:
            source, shape, strides, spread = arrays["x"], window.out_shape, window.strides, ones
        sizes = (np.array(source.shape[2:-2]) - 1) * spread + 1
        spans = (np.array(shape) - 1) * strides + 1
        # Taps that read padding alone all read the nearest, so memory does not grow with dilation.
        offsets = offsets.clip(-spans, sizes)
        first, last = offsets.min(0), offsets.max(0)
        widths = np.stack([-first, last + spans - sizes, np.subtract(spread, 1)], 1).tolist()

        def pad(array: jax.Array) -> jax.Array:
            config = [(0, 0, 0)] * array.ndim
            config[2 : 2 + window.rank] = map(tuple, widths)
            return lax.pad(array, jnp.zeros((), array.dtype), config)

        source_labels, labels = (arrays.get(role) for role in roles)
        return _Taps(
            pad(source),
            pad(jnp.ones((1, 1, *source.shape[2:-2]), bool)),
            None if source_labels is None else pad(source_labels),
            labels,
            spec.pad_label,
            shape,
            strides,
            (offsets - first).astype(np.int32),
        )

    def _shift(self, array: jax.Array, start: jax.Array) -> jax.Array:
        for axis, (size, stride) in enumerate(zip(self.shape, self.strides, strict=True)):
            span = (size - 1) * stride + 1
            array = lax.dynamic_slice_in_dim(
                array, start[axis], span, 2 + axis, allow_negative_indices=False
            )
            array = lax.slice_in_dim(array, 0, span, stride, 2 + axis)
        return array

    def at(self, start: jax.Array) -> tuple[jax.Array, jax.Array]:
        counts = self._shift(self.present, start)
        if self.source_labels is not None and self.labels is not None:
            counts &= self._shift(self.source_labels, start) == self.labels
            if self.pad_label is not None:
                counts &= self.labels != self.pad_label
        return self._shift(self.source, start), counts[..., None, None]


def _contract(spec: Spec, subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
    dtype = accumulator(a.dtype)
    return jnp.einsum(subscripts, a.astype(dtype), b.astype(dtype), precision=spec.precision)


def _gather(spec: Spec, taps: _Taps, kernel: jax.Array) -> jax.Array:
    """``kernel`` is ``(sets, 1, *window, source channels, groups, destination channels)``."""
    dtype = accumulator(kernel.dtype)
    weights = jnp.moveaxis(kernel.reshape(len(kernel), -1, *kernel.shape[-3:]), 1, 0)

    def term(start: jax.Array, weight: jax.Array) -> jax.Array:
        values, counts = taps.at(start)
        if weight.shape[1] == 1:
            product = values.astype(dtype) * jnp.expand_dims(
                weight, range(1, values.ndim - 3)
            ).astype(dtype)
        else:
            product = _contract(spec, "s...gi,sigo->s...go", values, weight)
        return jnp.where(counts, product, 0)

    step = lambda total, tap: (total + term(*tap), None)
    first = term(jnp.asarray(taps.starts[0]), weights[0])
    return lax.scan(step, first, (taps.starts[1:], weights[1:]), unroll=_UNROLL)[0]


def _kernel_grad(spec: Spec, taps: _Taps, dy: jax.Array) -> jax.Array:
    dtype = accumulator(dy.dtype)

    def term(_: None, start: jax.Array) -> tuple[None, jax.Array]:
        x, counts = taps.at(start)
        if x.shape[-1] == 1:
            products = jnp.where(counts, x.astype(dtype) * dy.astype(dtype), 0)
            return None, products.sum(tuple(range(1, x.ndim - 2)))[:, None]
        # Both factors are masked: 0 * NaN would leak.
        return None, _contract(
            spec, "s...gi,s...go->sigo", jnp.where(counts, x, 0), jnp.where(counts, dy, 0)
        )

    sums = jnp.moveaxis(lax.scan(term, None, jnp.asarray(taps.starts))[1], 0, 1)
    return sums.reshape(len(sums), 1, *spec.window.shape, *sums.shape[-3:])


def _by_taps(direction: Direction, spec: Spec, arrays: Arrays) -> jax.Array:
    taps = _Taps.of(spec, arrays, transposed=direction == "input_grad")
    if direction == "kernel_grad":
        return _kernel_grad(spec, taps, arrays["dy"])
    kernel = arrays["kernel"]
    return _gather(spec, taps, kernel if direction == "forward" else kernel.swapaxes(-1, -3))


def _by_lax(method: Method, direction: Direction, spec: Spec, arrays: Arrays) -> jax.Array:
    window, (ins, groups, outs) = spec.window, channels(arrays)
    spatial = "DHW"[-window.rank :]

    def conv(x: jax.Array, kernel: jax.Array) -> jax.Array:
        if method == "dot":
            y = jnp.dot(x.reshape(-1, ins), kernel.reshape(ins, outs), precision=spec.precision)
            return y.reshape(*x.shape[:-1], outs)
        y = lax.conv_general_dilated(
            x.reshape(*x.shape[:-2], -1),
            kernel.reshape(*window.shape, ins, -1),
            window.strides,
            window.padding,
            rhs_dilation=window.dilation,
            dimension_numbers=(f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"),
            feature_group_count=groups,
            precision=spec.precision,
        )
        return y.reshape(*y.shape[:-1], groups, outs)

    def transpose(f: Callable[[jax.Array], jax.Array], shape: Any, dy: jax.Array) -> jax.Array:
        return jax.linear_transpose(f, jax.typeof(dy).update(shape=shape))(dy)[0]

    def one_set(a: Arrays) -> jax.Array:
        if direction == "forward":
            return conv(a["x"], a["kernel"])
        if direction == "input_grad":
            shape = (a["dy"].shape[0], *window.in_shape, groups, ins)
            return transpose(lambda x: conv(x, a["kernel"]), shape, a["dy"])
        (images,) = jnp.broadcast_shapes(a["x"].shape[:1], a["dy"].shape[:1])
        x, dy = (jnp.broadcast_to(a[role], (images, *a[role].shape[1:])) for role in ("x", "dy"))
        return transpose(lambda kernel: conv(x, kernel), (1, *window.shape, ins, groups, outs), dy)

    factors = {role: arrays[role] for role in ("x", "kernel", "dy") if role in arrays}
    axes = {role: None if len(array) == 1 else 0 for role, array in factors.items()}
    operands = {role: array[0] if axes[role] is None else array for role, array in factors.items()}
    return jax.vmap(one_set, (axes,), axis_size=max(map(len, factors.values())))(operands)


def _estimates(spec: Spec, arrays: Arrays) -> jax.Array | None:
    """The sums of an int8 call in float32, if there are enough products to wrap them in int32."""
    if spec.window.taps * channels(arrays)[0] < PRODUCTS_THAT_WRAP or arrays["x"].size == 0:
        return None
    factors = {role: arrays[role].astype(jnp.float32) for role in ("x", "kernel")}
    return _by_taps("forward", spec, factors)


def compute(
    method: Method, direction: Direction, spec: Spec, arrays: Arrays, shape: tuple[int, ...]
) -> jax.Array:
    dtype = value_dtype(arrays)
    if 0 in shape:
        return jnp.zeros(shape, dtype)
    if any(array.size == 0 for array in arrays.values()):
        sums = jnp.zeros(shape, dtype)
    elif method == "taps":
        sums = _by_taps(direction, spec, arrays)
    else:
        sums = _by_lax(method, direction, spec, arrays)
    if is_quantized(arrays):
        sums = requantize(spec, arrays, sums.astype(jnp.int32), _estimates(spec, arrays))
    elif direction == "forward":
        sums = epilogue(spec, arrays, sums.astype(accumulator(dtype)))
    return jnp.broadcast_to(sums.astype(dtype), shape)
