"""Normalised convolution: sums, scaled by how much of the window they kept.

Such a call multiplies each sum by a *factor* before the bias. With ``spec.normalize`` it finds
the factors itself, and can return them for its derivatives. Without, they are an operand. A factor
is 0 where the window is empty.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_rrconv._src.core.derivatives import convolve, select
from jax_rrconv._src.core.epilogue import epilogue, flatten_pixels, spread_bias
from jax_rrconv._src.core.primitives import bind, forward_p
from jax_rrconv._src.core.roles import LABELS
from jax_rrconv._src.core.spec import Arrays, ForcedFamily, Op, Spec, accumulator, channels

# The room that products and quotients of the smallest weights get before they leave the type.
_HEADROOM = 2.0**48


class Normalization(NamedTuple):
    kind: str  # "count" or "weight"
    empty_value: jax.Array | np.ndarray | None  # the quotient where the divisor is 0; None is 0


def _lift_tiny_weights(kernel: jax.Array, rank: int) -> jax.Array:
    """Scales up the channels whose weights reach the bottom of the type, as a Gaussian's do.

    The quotient stays the same. Without this, products with those weights would flush to zero, and
    cotangents divided by them would overflow.
    """
    size, axes = jnp.abs(lax.stop_gradient(kernel)), tuple(range(-3 - rank, -2))
    is_tiny = (size > 0) & (size < jnp.finfo(kernel.dtype).tiny * _HEADROOM)
    lifted = is_tiny.any(axes, keepdims=True) & (size < 2**16).all(axes, keepdims=True)
    return kernel * jnp.where(lifted, _HEADROOM, 1).astype(kernel.dtype)


def unit_scale(values: jax.Array) -> jax.Array:
    """The power of two that brings each value between 1 and 2. Multiplying by it rounds nothing."""
    info = jnp.finfo(values.dtype)
    one = info.maxexp - 1  # the biased exponent of 1
    exponent = lax.bitcast_convert_type(jnp.abs(values), f"int{info.bits}") >> info.nmant
    return lax.bitcast_convert_type(jnp.maximum(2 * one - exponent, 1) << info.nmant, info.dtype)


def _divide(dividend: jax.Array, divisor: jax.Array) -> jax.Array:
    """``dividend / divisor``, or 0 where the divisor is 0.

    The derivative of a quotient squares the divisor, which can underflow or overflow. So both are
    first scaled to bring the divisor near 1.
    """
    empty = divisor == 0
    divisor = jnp.where(empty, 1, divisor)
    scale = unit_scale(divisor)
    return jnp.where(empty, 0, (dividend * scale) / (divisor * scale))


def divisor_spec(spec: Spec) -> Spec:
    """A divisor has other channel counts than its sums, which a forced family may not take."""
    forced = isinstance(spec.implementation, ForcedFamily)
    return (dataclasses.replace(spec, implementation="native") if forced else spec).linear()


def ones_like_inputs(spec: Spec, groups: int, like: jax.Array) -> jax.Array:
    """An input with one channel a group, shared along the batch axes of the output ``like``."""
    shared = (1,) * len(spec.batch_of("y", like))
    return jnp.ones((*shared, *spec.window.in_shape, groups, 1), accumulator(like.dtype))


def kept_weights(spec: Spec, arrays: Arrays, kernel: jax.Array) -> jax.Array:
    """For each output, the sum of the weights whose taps count, in the accumulator's type."""
    ones = ones_like_inputs(spec, kernel.shape[-2], arrays["x"])
    weights = kernel.astype(ones.dtype).sum(-3, keepdims=True)
    return convolve(divisor_spec(spec), {"x": ones, "kernel": weights, **select(arrays, *LABELS)})


def _divisors(spec: Spec, arrays: Arrays) -> tuple[jax.Array, int]:
    """The divisors, and the number that each factor is over its divisor."""
    if spec.normalize == "weight":
        return kept_weights(spec, arrays, arrays["kernel"]), 1
    shared = (1,) * len(spec.batch_of("x", arrays["x"]))
    ones = jnp.ones((*shared, *spec.window.shape, 1, 1, 1), jnp.float32)
    return kept_weights(spec, arrays, ones), spec.window.taps


def _factors(op: Op, arrays: Arrays, divisors: jax.Array, scale: int) -> jax.Array:
    shape = dataclasses.replace(op, results=("factors",)).result_shapes(arrays)["factors"]
    return jnp.broadcast_to(_divide(jnp.full((), scale, divisors.dtype), divisors), shape)


def compose(op: Op, arrays: Arrays) -> list[jax.Array]:
    """A normalised call in plain ones, which defines it."""
    spec, dtype = op.spec, accumulator(arrays["x"].dtype)
    # The sums can overflow a half type where their quotient does not, unless factors are 1 or more.
    summed = arrays["x"].dtype if spec.holes else dtype
    operands = {role: arrays[role].astype(summed) for role in ("x", "kernel")}
    sums = convolve(spec.linear(), operands | select(arrays, *LABELS)).astype(dtype)
    if spec.normalize is None:
        quotients, results = sums * arrays["given_factors"], {}
    else:
        divisors, scale = _divisors(spec, arrays)
        flat = _divide(flatten_pixels(spec, sums) * scale, flatten_pixels(spec, divisors))
        quotients = flat.reshape(sums.shape)
        results = {"factors": _factors(op, arrays, divisors, scale)}
        if "empty_value" in arrays:
            quotients = jnp.where(
                divisors == 0, spread_bias(spec, arrays["empty_value"]), quotients
            )
    y = epilogue(spec, arrays, quotients).astype(arrays["x"].dtype)
    results["y"] = jnp.broadcast_to(y, op.result_shapes(arrays)["y"])
    return [results[role] for role in op.results]


def expand_normalized(op: Op, arrays: Arrays) -> list[jax.Array]:
    """Finds the factors first where that saves a pass over the result, for kernels that scale."""
    spec = op.spec
    # A product with a reciprocal is not the quotient to the last bit, which a half type hides.
    scales = spec.normalize == "count" or (spec.normalize and arrays["x"].dtype.itemsize == 2)
    if not scales:
        return compose(op, arrays)
    divisors, scale = _divisors(spec, arrays)
    factors = _factors(op, arrays, divisors, scale)
    given = {role: array for role, array in arrays.items() if role != "empty_value"}
    given["given_factors"] = factors
    (y,) = bind(forward_p, dataclasses.replace(spec, normalize=None), given, ("y",))
    if "empty_value" in arrays:
        empty = jnp.broadcast_to(spread_bias(spec, arrays["empty_value"]), y.shape)
        y = jnp.where(divisors == 0, epilogue(spec, arrays, empty).astype(y.dtype), y)
    results = {"y": y, "factors": factors}
    return [results[role] for role in op.results]


def normalized_conv(spec: Spec, arrays: Arrays, normalization: Normalization) -> jax.Array:
    spec, arrays = dataclasses.replace(spec, normalize=normalization.kind), dict(arrays)
    dtype = arrays["x"].dtype
    if spec.normalize == "weight" and dtype != jnp.float16:
        arrays["kernel"] = _lift_tiny_weights(arrays["kernel"], spec.window.rank)
    if normalization.empty_value is not None:
        shape = (1,) * len(spec.batch_shape(arrays)) + channels(arrays)[1:]
        arrays["empty_value"] = jnp.full(shape, normalization.empty_value, accumulator(dtype))
    if any(spec.mesh_axes):  # see `counts_taps`
        return compose(Op(spec, tuple(arrays), ("y",)), arrays)[0]
    return bind(forward_p, spec, arrays, ("y",))[0]


def counts_taps(op: Op) -> bool:
    """Whether a tap adds something even where it reads zero.

    Past the ends of a split axis, a halo holds zeros that a kernel would take for inputs. So such a
    call is expanded first: its divisor then convolves ones, whose halos are zeros there too.
    """
    return op.spec.normalize is not None or "quotients" in op.operands
