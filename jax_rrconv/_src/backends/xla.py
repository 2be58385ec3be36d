"""The XLA path: the three plain primitives in ordinary JAX operations, for any platform.

XLA's own convolution and matrix product take arrays with two batch axes, sets and images.
"""

from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.lax import conv_general_dilated as lax_conv  # a user may put the drop-in in its place

from jax_rrconv._src.backends.xla_int8 import PRODUCTS_THAT_WRAP, requantize
from jax_rrconv._src.backends.xla_taps import Form, by_taps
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

# A sum over taps, XLA's own convolution, one matrix product, or the definition of a maximum.
Method = Form | Literal["conv", "dot", "maximum"]
TAP_METHODS: tuple[Form, ...] = ("taps", "loop", "products", "planes")


def _by_lax(method: Method, direction: Direction, spec: Spec, arrays: Arrays) -> jax.Array:
    window, (ins, groups, outs) = spec.window, channels(arrays)
    spatial = "DHW"[-window.rank :]

    def conv(x: jax.Array, kernel: jax.Array) -> jax.Array:
        if method == "dot":
            y = jnp.dot(x.reshape(-1, ins), kernel.reshape(ins, outs), precision=spec.precision)
            return y.reshape(*x.shape[:-1], outs)
        y = lax_conv(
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
        shape = (1, *window.shape, ins, groups, outs)
        dtype = accumulator(x.dtype) if spec.wide_gradients else x.dtype
        if method == "dot":
            rows = x.reshape(-1, ins).T, dy.reshape(-1, outs)
            return jnp.dot(*rows, precision=spec.precision, preferred_element_type=dtype).reshape(
                shape
            )
        return transpose(lambda kernel: conv(x.astype(dtype), kernel), shape, dy.astype(dtype))

    factors = {role: arrays[role] for role in ("x", "kernel", "dy") if role in arrays}
    axes = {role: None if len(array) == 1 else 0 for role, array in factors.items()}
    operands = {role: array[0] if axes[role] is None else array for role, array in factors.items()}
    return jax.vmap(one_set, (axes,), axis_size=max(map(len, factors.values())))(operands)


def _estimates(spec: Spec, arrays: Arrays) -> jax.Array | None:
    """The sums of an int8 call in float32, if there are enough products to wrap them in int32."""
    if spec.window.taps * channels(arrays)[0] < PRODUCTS_THAT_WRAP or arrays["x"].size == 0:
        return None
    factors = {role: arrays[role].astype(jnp.float32) for role in ("x", "kernel")}
    return by_taps("forward", spec, factors, None, "loop")


def compute(
    method: Method,
    direction: Direction,
    spec: Spec,
    arrays: Arrays,
    shape: tuple[int, ...],
    kept: tuple[bool, ...] | None = None,
) -> jax.Array:
    dtype = value_dtype(arrays)
    if direction == "kernel_grad" and spec.wide_gradients:
        dtype = accumulator(dtype)
    if 0 in shape:
        return jnp.zeros(shape, dtype)
    if any(array.size == 0 for array in arrays.values()):
        sums = jnp.zeros(shape, dtype)
    elif method in TAP_METHODS:
        sums = by_taps(direction, spec, arrays, kept, method)
    else:
        sums = _by_lax(method, direction, spec, arrays)
    if is_quantized(arrays):
        sums = requantize(spec, arrays, sums.astype(jnp.int32), _estimates(spec, arrays))
    elif direction == "forward":
        sums = epilogue(spec, arrays, sums.astype(accumulator(dtype)))
    return jnp.broadcast_to(sums.astype(dtype), shape)
