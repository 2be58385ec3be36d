"""Chooses how a primitive runs on a platform. The lowering and `explain` both ask here."""

import dataclasses
from collections.abc import Callable, Mapping

import jax
from jax.extend.core import Primitive

from jax_rrconv import _cpu_crossover, _crossover, _custom_call, _native, _xla
from jax_rrconv._batch import BatchFold
from jax_rrconv._derivatives import LINEAR_EXPANSIONS
from jax_rrconv._pooled import expand_pool
from jax_rrconv._primitives import (
    backward_p,
    forward_p,
    input_grad_p,
    kernel_grad_p,
    pool_p,
    quantized_p,
)
from jax_rrconv._spec import (
    Arrays,
    Direction,
    ForcedFamily,
    Op,
    Shaped,
    channels,
    has_outputs,
    result_dtype,
)

DIRECTIONS: dict[Primitive, Direction] = {
    forward_p: "forward",
    input_grad_p: "input_grad",
    kernel_grad_p: "kernel_grad",
    backward_p: "backward",
    pool_p: "forward",
    quantized_p: "forward",
}

# The fused primitives in terms of the plain ones, which are then planned on their own.
EXPANSIONS: dict[Primitive, Callable[[Op, Arrays], list[jax.Array]]] = {
    **LINEAR_EXPANSIONS,
    pool_p: expand_pool,
}

NATIVE_PLATFORMS = ("cpu", "cuda")
# For each, the calls that are better left to XLA.
_XLA_IS_FASTEST = {"cuda": _crossover.xla_is_fastest, "cpu": _cpu_crossover.xla_is_fastest}

# From this many weights a tap and group, a matrix product per tap beats the general kernel.
_MANY_WEIGHTS = 64


@dataclasses.dataclass(frozen=True)
class Plan:
    family: str | None  # a family of native kernels, or None for the XLA path
    reason: str
    refusals: Mapping[str, str] = dataclasses.field(default_factory=dict)
    scratch_bytes: int = 0
    lacks_build: bool = False  # whether only the build keeps this call off the native kernels


def folded_results(op: Op, arrays: Mapping[str, Shaped]) -> dict[str, jax.ShapeDtypeStruct]:
    fold = BatchFold(op, arrays)
    return {
        role: jax.ShapeDtypeStruct(fold.shape(shape), result_dtype(role, arrays))
        for role, shape in op.result_shapes(arrays).items()
    }


def _plan_native(direction: Direction, op: Op, arrays: Mapping[str, Shaped], platform: str) -> Plan:
    fold = BatchFold(op, arrays)
    types = {role: jax.ShapeDtypeStruct(fold.shape(a.shape), a.dtype) for role, a in arrays.items()}
    family, scratch_bytes, refusals = _custom_call.choose(
        _native.kernels(platform)[0], direction, op.spec, types | folded_results(op, arrays)
    )
    if family is None:
        reasons = "; ".join(f"{name} {reason}" for name, reason in refusals.items())
        return Plan(None, f"no {platform.upper()} family takes this call: {reasons}")
    forced = isinstance(op.spec.implementation, ForcedFamily)
    if family == "general" and op.spec.pool is not None and not forced:
        return Plan(None, "no tuned kernel fuses this pool", refusals)
    if family == "general" and op.spec.implementation is None:
        ins, _, outs = channels(arrays)
        if _xla.has_own_operation(op.spec, arrays) or ins * outs >= _MANY_WEIGHTS:
            reason = "no tuned kernel takes this call, and XLA is faster than the general one"
            return Plan(None, reason, refusals)
    return Plan(family, "the fastest family that takes this call", refusals, scratch_bytes)


def plan(primitive: Primitive, op: Op, arrays: Mapping[str, Shaped], platform: str) -> Plan:
    """A plan without a family for a fused primitive means: run its expansion."""
    implementation = op.spec.implementation
    if primitive not in DIRECTIONS:
        return Plan(None, "forward mode has no kernel of its own")
    if implementation == "xla":
        return Plan(None, "implementation='xla' was asked for")
    shapes = [*(a.shape for a in arrays.values()), *op.result_shapes(arrays).values()]
    if any(0 in shape for shape in shapes):
        return Plan(None, "an array is empty, so there is nothing to sum")

    module, unavailable_reason = _native.kernels(platform)
    if platform not in NATIVE_PLATFORMS:
        chosen = Plan(None, "the native kernels need a CPU or an NVIDIA GPU")
    elif implementation is None and _XLA_IS_FASTEST[platform](
        DIRECTIONS[primitive], op.spec, arrays
    ):
        chosen = Plan(None, "XLA is the better choice for groups of this width")
    elif any(jax.export.is_symbolic_dim(size) for shape in shapes for size in shape):
        chosen = Plan(None, "the native kernels need sizes that are not symbolic")
    elif module is None:
        chosen = Plan(None, unavailable_reason, lacks_build=True)
    elif has_outputs(arrays) and "dkernel" not in op.results:
        chosen = Plan(None, "only the kernel gradient is fused with the activation and the pool")
    elif primitive is backward_p and len(op.results) == 1 and op.spec.activation is None:
        chosen = Plan(None, "one gradient alone has a kernel of its own")
    else:
        chosen = _plan_native(DIRECTIONS[primitive], op, arrays, platform)
    if chosen.family is None and implementation is not None and primitive not in EXPANSIONS:
        raise ValueError(f"implementation={implementation!r} cannot run: {chosen.reason}")
    return chosen
