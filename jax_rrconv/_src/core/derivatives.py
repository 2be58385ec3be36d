"""JVP and transpose rules, and the fused primitives spelled out in the plain ones."""

import dataclasses
from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jax_rrconv._src.core.epilogue import activate, spread_bias, zero_padding
from jax_rrconv._src.core.operation import transpose_of
from jax_rrconv._src.core.pooling import DisjointWindows
from jax_rrconv._src.core.primitives import (
    backward_p,
    bind,
    forward_p,
    input_grad_p,
    kernel_grad_p,
    tangent_p,
)
from jax_rrconv._src.core.roles import LABELS, OUTPUTS
from jax_rrconv._src.core.spec import (
    Arrays,
    Op,
    Shape,
    Shaped,
    Spec,
    accumulator,
    has_outputs,
    is_depthwise,
)
from jax_rrconv._src.core.summed_gradients import needs_wide_parts, widened

# Up to this many taps along one axis, computing a depthwise sum again in the backward pass costs
# less than writing it to memory and reading it back: a GPU does about 10 multiply-adds in the time
# that it moves a byte. Sums that are kept in a half type have half the bytes.
CHEAP_TO_RECOMPUTE = 32

# The three sides of the trilinear form sum(dy * conv(x, kernel)). A plain primitive takes two of
# them and gives the form's gradient in the third.
_SIDES = {"dy": (forward_p, "y"), "x": (input_grad_p, "dx"), "kernel": (kernel_grad_p, "dkernel")}
_SIDE_OF_RESULT = {result: side for side, (_, result) in _SIDES.items()}


def convolve(spec: Spec, arrays: Arrays) -> jax.Array:
    return bind(forward_p, spec, arrays, ("y",))[0]


def select(arrays: Mapping[str, Any], *roles: str) -> dict[str, Any]:
    return {role: arrays[role] for role in roles if role in arrays}


def _side(side: str, spec: Spec, arrays: Arrays, kept: tuple[bool, ...] | None = None) -> jax.Array:
    """Computes one side from the other two in ``arrays``."""
    primitive, result = _SIDES[side]
    operands = select(arrays, *(role for role in _SIDES if role != side), *LABELS)
    kept = kept if side == "kernel" else None
    return bind(primitive, spec.linear(), operands, (result,), kept)[0]


def fit_gradient(gradient: jax.Array, shape: Shape) -> jax.Array:
    """Sums a gradient over the batch axes that its operand shares; broadcasts it on the rest."""
    axes = tuple(i for i, size in enumerate(shape) if size == 1 and gradient.shape[i] != 1)
    return jnp.broadcast_to(gradient.sum(axes, keepdims=True) if axes else gradient, shape)


def _own_axes(spec: Spec, avals: Mapping[str, Any]) -> tuple[bool, ...]:
    """For each batch axis, whether any of the arrays varies along it."""
    return tuple(size != 1 for size in spec.batch_shape(avals))


def _bias_grad(spec: Spec, arrays: Arrays, dy: jax.Array, kept: tuple[bool, ...]) -> jax.Array:
    sums = zero_padding(spec, arrays, dy).astype(accumulator(dy.dtype))
    sums = sums.sum(tuple(range(-2 - spec.window.rank, -2)))
    sums = sums.sum([i for i, keep in enumerate(kept) if not keep], keepdims=True)
    return sums if spec.wide_gradients else sums.astype(dy.dtype)


def _broadcast_bias(spec: Spec, arrays: Arrays, bias: jax.Array, shape: Shape) -> jax.Array:
    """Broadcasts in the accumulator's type, which makes the transpose sum in it."""
    wide = spread_bias(spec, bias.astype(accumulator(bias.dtype)))
    return jnp.broadcast_to(wide, shape).astype(arrays["x"].dtype)


def with_tangents(arrays: Arrays, tangents: Arrays) -> Arrays:
    return {**arrays, **{f"d{role}": tangent for role, tangent in tangents.items()}}


def _result_shape(spec: Spec, arrays: Arrays, tangents: Arrays) -> Shape:
    """After vmap, a tangent may have a batch axis that no primal has."""
    return Op(spec, (), ("y",)).result_shapes(with_tangents(arrays, tangents))["y"]


def offset_tangents(spec: Spec, arrays: Arrays, tangents: Arrays) -> list[jax.Array]:
    """What the tangents of the bias and the residual add to that of the sums."""
    terms = []
    if "bias" in tangents:
        shape = _result_shape(spec.unpooled(), arrays, select(tangents, "bias"))
        terms.append(_broadcast_bias(spec, arrays, tangents["bias"], shape))
    terms += select(tangents, "residual").values()
    return [zero_padding(spec, arrays, term) for term in terms]


def _fuses(spec: Spec, arrays: Arrays) -> bool:
    """A depthwise call is limited by memory, so one pass for all its gradients pays.

    The platform is not known yet. Where no kernel takes the fused call, it lowers to its expansion.
    """
    return spec.implementation != "xla" and is_depthwise(arrays)


def linear_tangent(spec: Spec, arrays: Arrays, tangents: Arrays, fuse: bool) -> jax.Array:
    """The tangent of a forward call before its activation."""
    products = select(tangents, "x", "kernel")
    if fuse and len(products) == 2:
        terms = [_tangent(spec.linear(), select(arrays, "x", "kernel", *LABELS), products)]
    else:
        terms = [_side("dy", spec, {**arrays, role: t}) for role, t in products.items()]
    terms += offset_tangents(spec, arrays, tangents)
    shape = _result_shape(spec.unpooled(), arrays, tangents)
    return jnp.broadcast_to(sum(terms[1:], terms[0]), shape)


def _tangent(spec: Spec, arrays: Arrays, tangents: Arrays) -> jax.Array:
    return bind(tangent_p, spec, with_tangents(arrays, tangents), ("y",))[0]


def where_positive(y: jax.Array, dz: jax.Array) -> jax.Array:
    """The tangent of a ReLU, from its result."""
    # Without the checkpoint, training would keep the comparisons instead of the outputs.
    return jax.checkpoint(lambda y, dz: jnp.where(y > 0, dz, 0), prevent_cse=False)(y, dz)


def _gate(spec: Spec, arrays: Arrays, values: jax.Array) -> jax.Array:
    """Multiplies by the activation's slope, from what the forward call kept."""
    if "given_sums" in arrays:
        sums, values = jnp.broadcast_arrays(arrays["given_sums"], values)
        return jax.jvp(partial(activate, spec, arrays), (sums,), (values,))[1]
    return values if spec.activation is None else jnp.where(arrays["output"] > 0, values, 0)


def _gated_tangent(spec: Spec, arrays: Arrays, tangents: Arrays, fuse: bool = False) -> jax.Array:
    """Only the selection of the winners is at the convolution's full size."""
    if spec.pool is None:
        return _gate(spec, arrays, linear_tangent(spec, arrays, tangents, fuse))
    terms = []
    if before := {role: t for role, t in tangents.items() if role != "bias"}:
        inputs = {role: a for role, a in arrays.items() if role not in OUTPUTS}
        dz = linear_tangent(spec.linear(), inputs, before, fuse=False)
        terms.append(DisjointWindows(spec.pool.window).select(dz, arrays["output_winners"]))
    if "bias" in tangents:
        shape = _result_shape(spec, arrays, tangents)
        terms.append(_broadcast_bias(spec, arrays, tangents["bias"], shape))
    return _gate(spec, arrays, sum(terms[1:], terms[0]))


def tangent_from_outputs(
    spec: Spec, arrays: Arrays, tangents: Arrays, **kept: jax.Array
) -> jax.Array:
    """The tangent after an activation, a max pool or both, from the forward call's `OUTPUTS`."""
    arrays = {**arrays, **kept}
    if spec.activation is None:
        del arrays["output"]
    # A residual's gradient is the cotangent of the sums, which XLA finds as fast unless the bias
    # needs its sum too.
    has_plain_residual = "residual" in tangents and ("bias" not in tangents or spec.pool)
    if "kernel" in tangents and not has_plain_residual:
        return _tangent(
            spec, {role: a for role, a in arrays.items() if role != "residual"}, tangents
        )
    # Without the checkpoint, training would keep the comparisons instead of the outputs.
    gated = partial(_gated_tangent, spec, fuse=_fuses(spec, arrays))
    return jax.checkpoint(gated, prevent_cse=False)(arrays, tangents)


def _expand_tangent(op: Op, operands: Arrays) -> list[jax.Array]:
    """`tangent_p` in plain primitives."""
    spec, arrays = op.spec, select(operands, "x", "kernel", "bias", *LABELS)
    tangents = {
        role: operands[f"d{role}"] for role in (*arrays, "residual") if f"d{role}" in operands
    }
    shape = op.result_shapes(operands)["y"]
    arrays["x"] = jnp.broadcast_to(
        arrays["x"], shape[: -spec.role_rank("y")] + arrays["x"].shape[-spec.role_rank("x") :]
    )
    if has_outputs(operands):
        return [_gated_tangent(spec, arrays | select(operands, *OUTPUTS), tangents)]
    dz = linear_tangent(spec, arrays, tangents, fuse=False)
    if spec.activation is None:
        return [dz]
    return [jax.jvp(partial(activate, spec, arrays), (convolve(spec.linear(), arrays),), (dz,))[1]]


def _expand_backward(op: Op, operands: Arrays) -> list[jax.Array]:
    """`backward_p` in plain primitives."""
    assert op.kept is not None
    spec, kept, arrays = op.spec, op.kept, select(operands, "x", "kernel", "bias", *LABELS)
    dz = operands["dy"]
    dz = jnp.broadcast_to(dz, spec.batch_shape(operands) + dz.shape[-spec.role_rank("dy") :])
    if has_outputs(operands):
        dz = _gate(spec, operands, dz)
    elif spec.activation is not None:
        z = jnp.broadcast_to(convolve(spec.linear(), arrays), dz.shape)
        (dz,) = jax.vjp(partial(activate, spec, arrays), z)[1](dz)
    known = {"dbias": _bias_grad(spec, arrays, dz, kept)} if "dbias" in op.results else {}
    if spec.pool is not None:
        winning = partial(
            DisjointWindows(spec.pool.window).select, winners=operands["output_winners"]
        )
        shape = dataclasses.replace(op, results=("dz",)).result_shapes(operands)["dz"]
        (dz,) = jax.linear_transpose(winning, jax.typeof(dz).update(shape=shape))(dz)
    return _from_dz(op, operands, known | {"dz": dz})


def _from_dz(op: Op, operands: Arrays, known: dict[str, jax.Array]) -> list[jax.Array]:
    """The results of a backward pass, given some of them and the cotangent of the sums."""
    sides = select(operands, "x", "kernel", *LABELS) | {"dy": known["dz"]}
    roles = tuple(role for role in ("dx", "dkernel") if role in op.results and role not in known)
    if len(roles) == 2 and has_outputs(operands) and is_depthwise(operands):
        gradients = bind(backward_p, op.spec.linear(), sides, roles, op.kept)
    else:
        gradients = [_side(_SIDE_OF_RESULT[role], op.spec, sides, op.kept) for role in roles]
    results = known | dict(zip(roles, gradients, strict=True))
    return [results[role] for role in op.results]


def through_dz(roles: tuple[str, ...], op: Op, operands: Arrays) -> list[jax.Array]:
    """A backward pass as one that gives ``roles``, dz among them, and then the other gradients."""
    first = bind(backward_p, op.spec, operands, roles, op.kept)
    return _from_dz(op, operands, dict(zip(roles, first, strict=True)))


def _forward_jvp(op: Op, arrays: Arrays, tangents: Arrays) -> tuple[Any, Any]:
    spec = dataclasses.replace(op.spec, trains_kernel="kernel" in tangents)
    window, fuse = spec.window, _fuses(spec, arrays)
    keeps_halves = arrays["x"].dtype.itemsize == 2 and spec.activation is not None
    is_cheap = window.strides == (1,) and window.taps <= CHEAP_TO_RECOMPUTE / (1 + keeps_halves)
    if fuse and is_cheap and "residual" not in arrays:
        return [convolve(spec, arrays)], [_tangent(spec, arrays, tangents)]
    if spec.activation == "relu" or (spec.activation and spec.implementation != "xla"):
        # The result of a ReLU tells its slope, and for any other the call keeps its sums.
        y, *sums = bind(
            forward_p, spec, arrays, ("y",) if spec.activation == "relu" else ("y", "sums")
        )
        kept = {"given_sums": sums[0]} if sums else {"output": y}
        return [y], [tangent_from_outputs(spec, arrays, tangents, **kept)]
    z, dz = convolve(spec.linear(), arrays), linear_tangent(spec, arrays, tangents, fuse)
    if spec.activation is not None:
        z, dz = jax.jvp(partial(activate, spec, arrays), (z,), (dz,))
    return [z], [dz]


def _expand_activated(op: Op, arrays: Arrays) -> list[jax.Array]:
    """A forward call that also gives its sums, as a convolution and a separate activation."""
    sums = convolve(op.spec.linear(), arrays)
    results = {"y": activate(op.spec, arrays, sums), "sums": sums}
    return [results[role] for role in op.results]


def _gradient_jvp(op: Op, arrays: Arrays, tangents: Arrays) -> tuple[Any, Any]:
    side = _SIDE_OF_RESULT[op.results[0]]
    terms = [_side(side, op.spec, {**arrays, role: t}, op.kept) for role, t in tangents.items()]
    return [_side(side, op.spec, arrays, op.kept)], [sum(terms[1:], terms[0])]


def _quantized_jvp(op: Op, arrays: Arrays, tangents: Arrays) -> tuple[Any, Any]:
    raise TypeError(
        "quantized_conv is for inference and cannot be differentiated. Train with grouped_conv on "
        "floats, or pass its arguments through lax.stop_gradient."
    )


def _is_shared(spec: Spec, x: Shaped, others: Mapping[str, Shaped]) -> bool:
    return spec.batch_of("x", x) != spec.batch_shape({**others, "x": x})


def _plain_transpose(
    op: Op, cotangents: list[jax.Array], known: Arrays, linear: Mapping[str, Any]
) -> Arrays:
    spec, (cotangent,) = op.spec, cotangents
    if spec.activation is not None or len(select(linear, *_SIDES)) > 1:
        raise TypeError(
            "a convolution can be transposed only without an activation, and in x or the kernel "
            "but not both; use jax.vjp."
        )
    known = {**known, _SIDE_OF_RESULT[op.results[0]]: cotangent}

    def gradient(role: str) -> jax.Array:
        kept = _own_axes(spec, select(linear, role))
        if role == "bias":
            return _bias_grad(spec, known, cotangent, kept)
        if role == "residual":
            return zero_padding(spec, known, cotangent)
        if role == "x" and _is_shared(spec, linear["x"], known):
            return _side(role, spec, widened(spec, known))
        return _side(role, spec, known, kept)

    return {r: fit_gradient(gradient(r), a.shape).astype(a.dtype) for r, a in linear.items()}


def transpose_tangent(
    op: Op, cotangents: list[jax.Array], known: Arrays, linear: Mapping[str, Any]
) -> Arrays:
    """A tangent transposes into a backward pass. All its other derivatives are its expansion's."""
    (cotangent,) = cotangents
    is_summed = "dx" in linear and _is_shared(op.spec, linear["dx"], {"dy": cotangent})
    is_fusible = not (is_summed and needs_wide_parts(op.spec, cotangent))
    if not (is_fusible and linear.keys() <= {"dx", "dkernel", "dbias", "dresidual"}):
        return transpose_of(tangent_p.expanded, op, cotangents, known, linear)
    primals = "x", "kernel", "bias", *LABELS, *OUTPUTS, "given_factors", "quotients"
    operands = select(known, *primals) | {"dy": cotangent}
    # A kernel launch gives each kept index its own weights, so the primals' axes are kept too.
    kept = _own_axes(op.spec, select({**known, **linear}, "kernel", "dkernel", "dbias"))
    if "dresidual" in linear:
        whole = Op(op.spec, (), tuple("dz" if r == "dresidual" else r for r in linear), kept)
        gradients = through_dz(("dz", *select(linear, "dbias")), whole, operands)
    else:
        gradients = bind(backward_p, op.spec, operands, tuple(linear), kept)
    results = zip(linear, gradients, strict=True)
    return {role: fit_gradient(result, linear[role].shape) for role, result in results}


forward_p.define(jvp=_forward_jvp, transpose=_plain_transpose)
forward_p.define(_expand_activated, when=lambda op: "sums" in op.results)
forward_p.define(jvp=_quantized_jvp, when=lambda op: "scale" in op.operands)
input_grad_p.define(jvp=_gradient_jvp, transpose=_plain_transpose)
kernel_grad_p.define(jvp=_gradient_jvp, transpose=_plain_transpose)
tangent_p.define(_expand_tangent, transpose=transpose_tangent)
backward_p.define(_expand_backward)
