"""Chooses how a primitive runs on a device. The lowering and `explain` both ask here."""

import dataclasses
from collections.abc import Mapping
from functools import partial

import jax

from jax_rrconv._src.backends import custom_call, native
from jax_rrconv._src.core.derivatives import (
    as_far_as_dz,
    select,
    through_dz,
)
from jax_rrconv._src.core.multiplier import on_repeated_channels
from jax_rrconv._src.core.operation import Expansion, Operation
from jax_rrconv._src.core.partial import with_zeros_in_holes
from jax_rrconv._src.core.primitives import (
    activated_p,
    backward_p,
    bind_with_border,
    forward_p,
    input_grad_p,
    kernel_grad_p,
    transposed_p,
)
from jax_rrconv._src.core.roles import LABELS
from jax_rrconv._src.core.spec import (
    ForcedFamily,
    Op,
    Shaped,
    has_outputs,
    is_depthwise,
    operand_dtype,
)
from jax_rrconv._src.core.summed_gradients import needs_wide_parts, with_wide_margins
from jax_rrconv._src.core.transposed import mirrored
from jax_rrconv._src.lowering.batch_folding import BatchFold, has_images_first
from jax_rrconv._src.lowering.crossovers import (
    labels_beat_zeros,
    mirror_is_faster,
    repeats_beat_groups,
    xla_beats_tuned_kernels,
    xla_beats_untuned_kernels,
)

_GRADIENTS = (input_grad_p, kernel_grad_p)
_PLAIN = (forward_p, *_GRADIENTS)

NATIVE_PLATFORMS = ("cpu", "cuda")


@dataclasses.dataclass(frozen=True)
class Plan:
    family: str | None  # a family of native kernels; None for an expansion or the XLA path
    reason: str
    refusals: Mapping[str, str] = dataclasses.field(default_factory=dict)
    slower: frozenset[str] = frozenset()  # the refusing families that could run the call
    scratch_bytes: int = 0
    lacks_kernels: bool = False  # whether only the device's obstacle keeps this call off them
    images_first: bool = False  # the order of the batch that the family gets
    # The call in terms of simpler ones, which are then planned on their own.
    expand: Expansion | None = None


def with_images_first(op: Op, images_first: bool) -> Op:
    return dataclasses.replace(op, spec=dataclasses.replace(op.spec, images_first=images_first))


def folded_results(op: Op, arrays: Mapping[str, Shaped]) -> dict[str, jax.ShapeDtypeStruct]:
    fold = BatchFold(op, arrays)
    return {
        role: jax.ShapeDtypeStruct(fold.shape(shape), op.result_dtype(role, arrays))
        for role, shape in op.result_shapes(arrays).items()
    }


def _choose_family(
    primitive: Operation, op: Op, arrays: Mapping[str, Shaped], device: native.Device
) -> Plan:
    spec, fold = op.spec, BatchFold(op, arrays)
    types = {
        role: jax.ShapeDtypeStruct(fold.shape(array.shape), operand_dtype(role, arrays))
        for role, array in arrays.items()
    }
    family, tuned, scratch_bytes, refusals, slower = custom_call.choose(
        device, primitive.direction, spec, types | folded_results(op, arrays)
    )
    if family is None:
        reasons = "; ".join(f"{name} {reason}" for name, reason in refusals.items())
        return Plan(None, f"no {device.platform.upper()} family takes this call: {reasons}")
    if not tuned and primitive.expand and not isinstance(spec.implementation, ForcedFamily):
        return Plan(None, "no tuned kernel takes the fused call", refusals, slower)
    if not tuned and spec.implementation is None and xla_beats_untuned_kernels(spec, arrays):
        reason = f"no tuned kernel takes this call, and XLA is faster than the {family} one"
        return Plan(None, reason, refusals, slower)
    reason = "the fastest family that takes this call"
    return Plan(family, reason, refusals, slower, scratch_bytes, images_first=spec.images_first)


def _plan_whole(
    primitive: Operation, op: Op, arrays: Mapping[str, Shaped], device: native.Device
) -> Plan:
    """The family that runs the call as it stands, or why none does."""
    implementation = op.spec.implementation
    if primitive.direction == "tangent":
        return Plan(None, "forward mode has no kernel of its own")
    if implementation == "xla":
        return Plan(None, "implementation='xla' was asked for")
    shapes = [*(a.shape for a in arrays.values()), *op.result_shapes(arrays).values()]
    platform, direction = device.platform, primitive.direction
    if _is_empty(op, arrays):
        return Plan(None, "an array is empty, so there is nothing to sum")
    if platform not in NATIVE_PLATFORMS:
        return Plan(None, "the native kernels need a CPU or an NVIDIA GPU")
    if implementation is None and xla_beats_tuned_kernels(platform, direction, op.spec, arrays):
        return Plan(None, "XLA is the better choice for this many channels")
    if any(jax.export.is_symbolic_dim(size) for shape in shapes for size in shape):
        return Plan(None, "the native kernels need sizes that are not symbolic")
    if device.kernels is None:
        return Plan(None, device.obstacle, lacks_kernels=True)
    if limit := custom_call.format_limit(direction, op):
        return Plan(None, limit)
    if has_images_first(op, arrays):
        in_place = _choose_family(primitive, with_images_first(op, True), arrays, device)
        if in_place.family is not None:
            return in_place
    return _choose_family(primitive, op, arrays, device)


def _plan_fused(
    primitive: Operation, op: Op, arrays: Mapping[str, Shaped], device: native.Device
) -> Plan:
    """As `_plan_whole`, but it saves no pass at the price of a slower family for the products."""
    chosen = _plan_whole(primitive, op, arrays, device)
    if chosen.family is None:
        return chosen
    if primitive is transposed_p:
        plain, roles, result = input_grad_p, ("dy", "kernel"), "dx"
    elif primitive is activated_p:
        plain, roles, result = forward_p, ("x", "kernel"), "y"
    elif (
        has_outputs(arrays)
        and primitive is backward_p
        and is_depthwise(arrays)
        and not op.spec.pool
    ):
        plain, roles, result = kernel_grad_p, ("x", "dy"), "dkernel"
    else:
        return chosen
    operands = select(arrays, *roles, *LABELS)
    products = Op(op.spec.linear(), tuple(operands), (result,), op.kept)
    alone = _plan_whole(plain, products, operands, device)
    # A family that gives up the products alone has judged that fusing makes up for them.
    if chosen.family == alone.family or chosen.family in alone.slower:
        return chosen
    return Plan(None, "the fastest family for these products does not fuse the rest")


def _is_empty(op: Op, arrays: Mapping[str, Shaped]) -> bool:
    shapes = [*(a.shape for a in arrays.values()), *op.result_shapes(arrays).values()]
    return any(0 in shape for shape in shapes)


def _prefers_zeros(
    primitive: Operation, op: Op, arrays: Mapping[str, Shaped], device: native.Device
) -> bool:
    """Whether a call with holes is faster on XLA's own code, which knows no labels."""
    spec, values = op.spec, {role: a for role, a in arrays.items() if role not in LABELS}
    if (
        not spec.holes
        or len(values) == len(arrays)
        or primitive.direction in ("tangent", "backward")
    ):
        return False
    if spec.implementation is not None:
        return spec.implementation == "xla"
    if labels_beat_zeros(device.gpu, spec, arrays):
        return False
    platform = device.platform
    is_native = platform in NATIVE_PLATFORMS
    return not is_native or xla_beats_tuned_kernels(platform, primitive.direction, spec, values)


def _joins_border(
    primitive: Operation, op: Op, arrays: Mapping[str, Shaped], device: native.Device
) -> bool:
    """Whether to write out the copies in the padding, given that no kernel takes the whole call."""
    if not op.spec.window.modes or primitive.direction == "tangent":
        return False
    if primitive is not backward_p or "dkernel" not in op.results:
        return True
    # Apart from the input gradient, the kernel gradient may need no copy of x.
    factors = select(arrays, "x", "dy", *LABELS)
    part = Op(op.spec.linear(), tuple(factors), ("dkernel",), op.kept)
    return _plan_whole(kernel_grad_p, part, factors, device).family is None


def _stops_at_dz(
    primitive: Operation, op: Op, arrays: Mapping[str, Shaped], device: native.Device
) -> bool:
    """Whether a kernel takes all of a backward pass but its input gradient."""
    if "dkernel" not in op.results or not (has_outputs(arrays) or "quotients" in arrays):
        return False
    return _plan_fused(primitive, as_far_as_dz(op), arrays, device).family is not None


def plan(primitive: Operation, op: Op, arrays: Mapping[str, Shaped], device: native.Device) -> Plan:
    if _prefers_zeros(primitive, op, arrays, device):
        expand = partial(with_zeros_in_holes, primitive)
        return Plan(None, "zeros stand in for the holes", expand=expand)
    if primitive in _PLAIN and repeats_beat_groups(
        device.platform, primitive.direction, op.spec, arrays
    ):
        expand = partial(on_repeated_channels, primitive)
        return Plan(None, "the channels are repeated for a depthwise call", expand=expand)
    if primitive in _GRADIENTS and mirror_is_faster(device.platform, op.spec, arrays):
        return Plan(None, "x and dy trade places", expand=mirrored)
    chosen = _plan_fused(primitive, op, arrays, device)
    if chosen.family is not None:
        return chosen
    if op.spec.window.modes and "dx" in op.results and needs_wide_parts(op.spec, arrays["dy"]):
        if primitive is input_grad_p:
            return dataclasses.replace(chosen, expand=with_wide_margins)
    elif _joins_border(primitive, op, arrays, device):
        return dataclasses.replace(chosen, expand=partial(bind_with_border, primitive))
    if _stops_at_dz(primitive, op, arrays, device):
        return dataclasses.replace(chosen, expand=partial(through_dz, primitive))
    if primitive.expand is not None:
        return dataclasses.replace(chosen, expand=primitive.expand)
    if op.spec.implementation not in (None, "xla") and not _is_empty(op, arrays):
        raise ValueError(f"implementation={op.spec.implementation!r} cannot run: {chosen.reason}")
    return chosen
