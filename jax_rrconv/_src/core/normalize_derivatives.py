"""Derivatives of a normalised call, which reuse its factors and quotients.

With ``q = factor * conv(x, kernel)``, the tangent is ``factor * (d conv - q * d divisor)``.
Only the divisor of ``normalize="weight"`` varies. A tangent with factors is that in one piece, so
that its transpose can be one kernel.
"""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jax_rrconv._src.core.derivatives import (
    linear_tangent,
    offset_tangents,
    select,
    transpose_tangent,
    where_positive,
    with_tangents,
)
from jax_rrconv._src.core.epilogue import activate, epilogue, spread_bias, zero_padding
from jax_rrconv._src.core.normalize import (
    compose,
    divisor_spec,
    expand_normalized,
    kept_weights,
    ones_like_inputs,
    unit_scale,
)
from jax_rrconv._src.core.operation import jvp_of, transpose_of, zero_tangent
from jax_rrconv._src.core.primitives import backward_p, bind, forward_p, kernel_grad_p, tangent_p
from jax_rrconv._src.core.roles import LABELS
from jax_rrconv._src.core.spec import Arrays, Op, Spec, accumulator, channels, rounded


def _unless_empty(factors: jax.Array, values: jax.Array) -> jax.Array:
    """What an empty window holds, even NaN, goes nowhere."""
    return jnp.where(factors == 0, 0, values.astype(factors.dtype))


def _expand_tangent(op: Op, operands: Arrays) -> list[jax.Array]:
    spec, factors = op.spec, operands["given_factors"]
    arrays = {role: operands[role].astype(factors.dtype) for role in ("x", "kernel")}
    tangents = {r: operands[f"d{r}"].astype(factors.dtype) for r in arrays if f"d{r}" in operands}
    arrays |= select(operands, *LABELS)
    change = linear_tangent(spec, arrays, tangents, fuse=False)
    if "quotients" in operands and "kernel" in tangents:
        quotients = _unless_empty(factors, operands["quotients"])
        change -= quotients * kept_weights(spec, arrays, tangents["kernel"])
    dq = (factors * _unless_empty(factors, change)).astype(operands["x"].dtype)
    return [jnp.broadcast_to(dq, op.result_shapes(operands)["y"])]


def _scaled_cotangents(operands: Arrays) -> jax.Array:
    factors = operands["given_factors"]
    return factors * _unless_empty(factors, operands["dy"])


def _could_overflow(spec: Spec, operands: Arrays) -> bool:
    """Whether a scaled cotangent could leave its type. bfloat16 has the range of the factors."""
    return operands["x"].dtype == jnp.float16 and not spec.holes


def _gradients(op: Op, operands: Arrays, dz: jax.Array) -> dict[str, jax.Array]:
    """From the scaled cotangents, in whose type the products are taken."""
    spec, factors = op.spec, operands["given_factors"]
    arrays = {role: operands[role].astype(dz.dtype) for role in ("x", "kernel")}
    labels, wide = select(operands, *LABELS), dataclasses.replace(spec, wide_gradients=True)
    weighs = "quotients" in operands and "dkernel" in op.results
    roles = tuple(role for role in op.results if role != "dz")
    # The two terms of such a kernel gradient nearly cancel, so neither is rounded.
    sums = bind(backward_p, wide if weighs else spec, arrays | labels | {"dy": dz}, roles, op.kept)
    results = dict(zip(roles, sums, strict=True))
    if weighs:
        ones = ones_like_inputs(spec, channels(operands)[1], dz)
        of_divisors = dz.astype(factors.dtype) * _unless_empty(factors, operands["quotients"])
        terms = {"x": ones, "dy": of_divisors, **labels}
        (through_divisors,) = bind(kernel_grad_p, divisor_spec(spec), terms, ("dkernel",), op.kept)
        results["dkernel"] -= through_divisors
    return results


def _expand_backward(op: Op, operands: Arrays) -> list[jax.Array]:
    dz = _scaled_cotangents(operands)
    if not _could_overflow(op.spec, operands):
        dz = rounded(dz, operands["x"].dtype)
    results = _gradients(op, operands, dz)
    if "dz" in op.results:
        results["dz"] = jnp.broadcast_to(dz, op.result_shapes(operands)["dz"])
    return [results[role].astype(op.result_dtype(role, operands)) for role in op.results]


def _lower_backward(op: Op, operands: Arrays) -> list[jax.Array]:
    """Spares float16 a float32 copy of x. It is not linear, so it cannot be the definition.

    For the kernel gradient each channel's cotangents are scaled to fill float16, as in loss
    scaling. The input gradient takes them in float32, so that no region changes another's rounding.
    """
    if "dkernel" not in op.results or not _could_overflow(op.spec, operands):
        return _expand_backward(op, operands)
    assert op.kept is not None
    dz = _scaled_cotangents(operands)
    summed = [i for i in range(dz.ndim - 2) if i >= len(op.kept) or not op.kept[i]]
    sizes = jnp.where(jnp.isfinite(dz), jnp.abs(dz), 0)
    scale = unit_scale(sizes.max(summed, keepdims=True, initial=2.0**-100) / 2**14)
    wide = dataclasses.replace(op.spec, wide_gradients=True)
    of_kernel = dataclasses.replace(op, spec=wide, results=("dkernel",))
    results = _gradients(of_kernel, operands, rounded(dz * scale, operands["x"].dtype))
    results["dkernel"] /= jnp.expand_dims(scale, -3)
    if "dx" in op.results:
        results |= _gradients(dataclasses.replace(op, results=("dx",)), operands, dz)
    return [results[role].astype(op.result_dtype(role, operands)) for role in op.results]


def _sum_tangent(spec: Spec, arrays: Arrays, tangents: Arrays, kept: Arrays) -> jax.Array:
    """The tangent before the activation. ``kept`` has the factors and any quotients."""
    terms = offset_tangents(spec, arrays, tangents)
    if products := select(tangents, "x", "kernel"):
        operands = with_tangents(select(arrays, "x", "kernel", *LABELS) | dict(kept), products)
        terms += bind(tangent_p, spec.linear(), operands, ("y",))
    if "empty_value" in tangents:
        empty = jnp.where(kept["given_factors"] == 0, spread_bias(spec, tangents["empty_value"]), 0)
        terms.append(zero_padding(spec, arrays, empty).astype(arrays["x"].dtype))
    return sum(terms[1:], terms[0])


def _normalized_jvp(op: Op, arrays: Arrays, tangents: Arrays) -> tuple[Any, Any]:
    spec = op.spec
    if "given_factors" in tangents:
        return jvp_of(compose, op, arrays, tangents)

    # The kernel stops at the last value that the derivatives need. ReLU's result tells its slope.
    weighs, dtype = spec.normalize == "weight" and "kernel" in tangents, arrays["x"].dtype
    is_gated = spec.activation == "relu" and not weighs
    later = select(arrays, "bias", "residual") if weighs else {}
    inner = {role: array for role, array in arrays.items() if role not in later}
    linear = dataclasses.replace(spec, activation=None)
    roles = ("y",) if spec.normalize is None else ("y", "factors")
    z, *found = bind(forward_p, spec if is_gated else linear, inner, roles)
    factors = found[0] if found else arrays["given_factors"]
    kept = {"given_factors": factors} | ({"quotients": z} if weighs else {})
    if later:
        z = epilogue(linear, arrays, z.astype(accumulator(dtype))).astype(dtype)
    dz = _sum_tangent(spec, arrays, tangents, kept)
    z, dz = jnp.broadcast_arrays(z, dz)
    if is_gated:
        dz = where_positive(z, dz)
    elif spec.activation is not None:
        z, dz = jax.jvp(partial(activate, spec, arrays), (z,), (dz,))
    if "factors" not in op.results:
        return [z], [dz]
    factors = jnp.broadcast_to(factors, op.result_shapes(arrays)["factors"])
    if not weighs:
        return [z, factors], [dz, zero_tangent(factors)]
    # The square of a factor could overflow.
    change = -factors * (factors * kept_weights(spec, arrays, tangents["kernel"]))
    return [z, factors], [dz, change]


def _scales(op: Op) -> bool:
    return op.spec.normalize is not None or "given_factors" in op.operands


forward_p.define(expand_normalized, _normalized_jvp, partial(transpose_of, compose), when=_scales)
tangent_p.define(_expand_tangent, transpose=transpose_tangent, when=_scales)
backward_p.define(
    _lower_backward,
    partial(jvp_of, _expand_backward),
    partial(transpose_of, _expand_backward),
    when=_scales,
)
