"""Chooses how a primitive runs on a device. The lowering and `explain` both ask here."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
from jax.extend.core import Jaxpr, Primitive, jaxprs_in_params

from jax_rrconv._src.backends import custom_call, native
from jax_rrconv._src.core.derivatives import LINEAR_EXPANSIONS
from jax_rrconv._src.core.pool_derivatives import expand_pool
from jax_rrconv._src.core.primitives import (
    PRIMITIVES,
    backward_p,
    bind_with_border,
    forward_p,
    input_grad_p,
    kernel_grad_p,
    pool_p,
    quantized_p,
)
from jax_rrconv._src.core.spec import Arrays, Direction, ForcedFamily, Op, Shaped, result_dtype
from jax_rrconv._src.core.update import Update, update_p
from jax_rrconv._src.lowering.batch_folding import BatchFold
from jax_rrconv._src.lowering.crossovers import xla_beats_tuned_kernels, xla_beats_untuned_kernels

DIRECTIONS: dict[Primitive, Direction] = {
    forward_p: "forward",
    input_grad_p: "input_grad",
    kernel_grad_p: "kernel_grad",
    backward_p: "backward",
    pool_p: "forward",
    quantized_p: "forward",
}

# The fused primitives in terms of the plain ones.
_EXPANSIONS: dict[Primitive, Callable[[Op, Arrays], list[jax.Array]]] = {
    **LINEAR_EXPANSIONS,
    pool_p: expand_pool,
}

NATIVE_PLATFORMS = ("cpu", "cuda")


@dataclasses.dataclass(frozen=True)
class Plan:
    family: str | None  # a family of native kernels, or None for the XLA path
    reason: str
    refusals: Mapping[str, str] = dataclasses.field(default_factory=dict)
    slower: frozenset[str] = frozenset()  # the refusing families that could run the call
    scratch_bytes: int = 0
    lacks_build: bool = False  # whether only the build keeps this call off the native kernels


def folded_results(op: Op, arrays: Mapping[str, Shaped]) -> dict[str, jax.ShapeDtypeStruct]:
    fold = BatchFold(op, arrays)
    return {
        role: jax.ShapeDtypeStruct(fold.shape(shape), result_dtype(role, arrays))
        for role, shape in op.result_shapes(arrays).items()
    }


def _plan_native(
    direction: Direction, op: Op, arrays: Mapping[str, Shaped], device: native.Device
) -> Plan:
    spec, fold = op.spec, BatchFold(op, arrays)
    types = {role: jax.ShapeDtypeStruct(fold.shape(a.shape), a.dtype) for role, a in arrays.items()}
    family, tuned, scratch_bytes, refusals, slower = custom_call.choose(
        device, direction, spec, types | folded_results(op, arrays)
    )
    if family is None:
        reasons = "; ".join(f"{name} {reason}" for name, reason in refusals.items())
        return Plan(None, f"no {device.platform.upper()} family takes this call: {reasons}")
    if not tuned and spec.pool is not None and not isinstance(spec.implementation, ForcedFamily):
        return Plan(None, "no tuned kernel fuses this pool", refusals, slower)
    if not tuned and spec.implementation is None and xla_beats_untuned_kernels(spec, arrays):
        reason = f"no tuned kernel takes this call, and XLA is faster than the {family} one"
        return Plan(None, reason, refusals, slower)
    return Plan(family, "the fastest family that takes this call", refusals, slower, scratch_bytes)


def expansion(primitive: Primitive, op: Op) -> Callable[[Op, Arrays], list[jax.Array]] | None:
    """The call in terms of simpler ones, which are then planned on their own."""
    if op.spec.window.modes and primitive in DIRECTIONS:
        return partial(bind_with_border, primitive)
    return _EXPANSIONS.get(primitive)


def plan(primitive: Primitive, op: Op, arrays: Mapping[str, Shaped], device: native.Device) -> Plan:
    """A plan without a family means: run the expansion, if the call has one."""
    implementation = op.spec.implementation
    if primitive not in DIRECTIONS:
        return Plan(None, "forward mode has no kernel of its own")
    if op.spec.window.modes:
        return Plan(None, "the copies in the padding are written out first")
    if implementation == "xla":
        return Plan(None, "implementation='xla' was asked for")
    shapes = [*(a.shape for a in arrays.values()), *op.result_shapes(arrays).values()]
    if any(0 in shape for shape in shapes):
        return Plan(None, "an array is empty, so there is nothing to sum")

    platform, direction = device.platform, DIRECTIONS[primitive]
    module, unavailable_reason = native.kernels(platform)
    if platform not in NATIVE_PLATFORMS:
        chosen = Plan(None, "the native kernels need a CPU or an NVIDIA GPU")
    elif implementation is None and xla_beats_tuned_kernels(platform, direction, op.spec, arrays):
        chosen = Plan(None, "XLA is the better choice for groups of this width")
    elif any(jax.export.is_symbolic_dim(size) for shape in shapes for size in shape):
        chosen = Plan(None, "the native kernels need sizes that are not symbolic")
    elif module is None:
        chosen = Plan(None, unavailable_reason, lacks_build=True)
    elif limit := custom_call.format_limit(direction, op):
        chosen = Plan(None, limit)
    else:
        chosen = _plan_native(direction, op, arrays, device)
    if chosen.family is None and implementation is not None and primitive not in _EXPANSIONS:
        raise ValueError(f"implementation={implementation!r} cannot run: {chosen.reason}")
    return chosen


def plan_update(op: Update, arrays: Mapping[str, Shaped], platform: str) -> Plan:
    sizes = [size for array in arrays.values() for size in array.shape]
    if op.implementation == "xla":
        return Plan(None, "implementation='xla' was asked for")
    if 0 in sizes:
        return Plan(None, "an array is empty")
    if platform != "cpu":
        chosen = Plan(None, "the native kernel for a pool of states needs a CPU")
    elif any(map(jax.export.is_symbolic_dim, sizes)):
        chosen = Plan(None, "the native kernels need sizes that are not symbolic")
    elif native.cpu is None:
        chosen = Plan(None, native.cpu_unavailable_reason, lacks_build=True)
    elif isinstance(op.implementation, ForcedFamily):
        chosen = Plan(op.implementation.name, "it was asked for")
    else:
        chosen = Plan(native.cpu.update_family(), "the fastest family that takes this call")
    if chosen.family is None and op.implementation is not None:
        raise ValueError(f"implementation={op.implementation!r} cannot run: {chosen.reason}")
    return chosen


class PlannedCall(NamedTuple):
    direction: Direction | Literal["update"]
    op: Op | Update
    arrays: Mapping[str, Shaped]
    plan: Plan


def planned_calls(jaxpr: Jaxpr, device: native.Device) -> Iterator[PlannedCall]:
    """Each convolution in program order, as it will be lowered."""
    for eqn in jaxpr.eqns:
        if eqn.primitive not in (*PRIMITIVES, update_p):
            for inner in jaxprs_in_params(eqn.params):
                yield from planned_calls(inner, device)
            continue
        op = eqn.params["op"]
        avals: list[Any] = [var.aval for var in eqn.invars]
        arrays = {
            role: jax.ShapeDtypeStruct(aval.shape, aval.dtype)
            for role, aval in zip(op.operands, avals, strict=True)
        }
        if eqn.primitive is update_p:
            yield PlannedCall("update", op, arrays, plan_update(op, arrays, device.platform))
            continue
        chosen = plan(eqn.primitive, op, arrays, device)
        if chosen.family is None and (expand := expansion(eqn.primitive, op)):
            expanded = jax.make_jaxpr(expand, static_argnums=0)(op, arrays)
            yield from planned_calls(expanded.jaxpr, device)
            continue
        yield PlannedCall(DIRECTIONS[eqn.primitive], op, arrays, chosen)
