"""The ways to run a convolution: on a family, in one of XLA's forms, or as other calls."""

import dataclasses
import math
from collections.abc import Iterator
from functools import partial

import jax

from jax_rrconv._src.backends import custom_call, xla_forms
from jax_rrconv._src.backends.xla_int8 import in_float32, suits_float32
from jax_rrconv._src.core.derivatives import select, through_dz
from jax_rrconv._src.core.partial import with_zeros_in_holes
from jax_rrconv._src.core.patches import has_patches, on_patches
from jax_rrconv._src.core.primitives import bind_with_border, input_grad_p, is_plain, kernel_grad_p
from jax_rrconv._src.core.roles import LABELS
from jax_rrconv._src.core.spec import Op, channels, has_outputs, is_quantized, operand_dtype
from jax_rrconv._src.core.summed_gradients import (
    needs_wide_parts,
    on_repeated_channels,
    with_wide_margins,
)
from jax_rrconv._src.core.transposed import mirrored
from jax_rrconv._src.lowering.batch_folding import BatchFold, has_images_first
from jax_rrconv._src.lowering.plan import Call, Offer, Plan, plan

# A backward pass may stop at the cotangent of the sums. Each way has a name, the gradient that
# makes that call worth making, and those that it leaves to later calls.
_STOPS_AT_DZ = (
    ("the input gradient apart", "dkernel", ("dx",)),
    ("the slope apart", "dbias", ("dx", "dkernel")),
)
_ON_PATCHES = "each window as one pixel"


def with_images_first(call: Call, images_first: bool) -> Call:
    spec = dataclasses.replace(call.op.spec, images_first=images_first)
    return call._replace(op=dataclasses.replace(call.op, spec=spec))


def folded_types(call: Call) -> dict[str, jax.ShapeDtypeStruct]:
    """Of the operands and the results, as a back end gets them."""
    op, arrays, fold = call.op, call.arrays, BatchFold(call.op, call.arrays)
    shapes = {role: array.shape for role, array in arrays.items()} | op.result_shapes(arrays)
    dtype = lambda role: (operand_dtype if role in arrays else op.result_dtype)(role, arrays)
    return {role: jax.ShapeDtypeStruct(fold.shape(s), dtype(role)) for role, s in shapes.items()}


def _is_empty(call: Call) -> bool:
    return 0 in call.sizes or any(0 in s for s in call.op.result_shapes(call.arrays).values())


def _families(call: Call) -> Plan:
    direction, device = call.primitive.direction, call.device
    if call.obstacle or _is_empty(call):
        return Plan([], {})
    if limit := custom_call.format_limit(direction, call.op):
        return Plan([], {"every family": f"has this limit: {limit}"})
    offers, is_reordered = [], has_images_first(call.op, call.arrays)
    for images_first in (True, False) if is_reordered else (False,):
        ordered = with_images_first(call, images_first)
        types = folded_types(ordered)
        bids, refusals = custom_call.rank(device, direction, ordered.op.spec, types)
        transposes = 0.0
        if is_reordered and not images_first:
            moved = 2 * sum(map(xla_forms.size_in_bytes, types.values()))
            transposes = device.estimate(xla_forms.passes(2, moved))
        offers += [
            Offer(family, microseconds + transposes, work, family, images_first=images_first)
            for family, microseconds, work in bids
        ]
    return Plan(offers, refusals)


def _forms(call: Call) -> Iterator[Offer]:
    direction, op = call.primitive.direction, call.op
    is_allowed = op.implementation in (None, "xla") or _is_empty(call)
    if not call.primitive.expansion(op) and not op.spec.window.modes and is_allowed:
        for form in xla_forms.forms(direction, op.spec, call.arrays, call.partitioned):
            work, microseconds = None, math.nan
            if call.is_priced:
                work = xla_forms.work(form, direction, op, call.arrays)
                microseconds = sum(
                    map(call.device.estimate, [work, xla_forms.compiling(form, op.spec)])
                )
            is_at_home = form in ("conv", "dot") and channels(call.arrays)[1] == 1
            is_fallback = call.lacks_kernels and not is_at_home
            yield Offer(f"xla:{form}", microseconds, work, form=form, is_fallback=is_fallback)


def _parts(call: Call) -> Iterator[Offer]:
    """Rewrites that need less of a kernel: no copies in the padding, or less that is fused."""
    primitive, op, arrays = call.primitive, call.op, call.arrays
    has_copies = bool(op.spec.window.modes) and primitive.direction != "tangent"
    if has_copies and "dx" in op.results and needs_wide_parts(op.spec, arrays["dy"]):
        if primitive is input_grad_p:
            yield Offer("the margins in float32", expand=with_wide_margins)
    elif has_copies:
        # With "xla" the spatial axes may be split.
        expand = partial(bind_with_border, primitive, gathers=op.spec.implementation != "xla")
        yield Offer("a padded copy of x", expand=expand)
    has_slopes = has_outputs(arrays) or "quotients" in arrays
    if primitive.direction == "backward" and has_slopes and "dz" not in op.results:
        for name, needed, later in _STOPS_AT_DZ:
            roles = ("dz", *(role for role in op.results if role not in later))
            first = call._replace(op=dataclasses.replace(op, results=roles))
            if needed in roles and _families(first).offers:
                yield Offer(name, expand=partial(through_dz, roles))
    if primitive.expansion(op) and (not has_copies or primitive.direction == "backward"):
        yield Offer("separate passes", expand=primitive.expanded)


def _trains_on_patches(call: Call) -> bool:
    """Whether the gradient of the kernel copies the same patches. XLA then does so just once."""
    spec, arrays = call.op.spec, call.arrays
    if not spec.trains_kernel:
        return False
    dy = jax.ShapeDtypeStruct(call.op.result_shapes(arrays)["y"], arrays["x"].dtype)
    operands = select(arrays, "x", *LABELS) | {"dy": dy}
    kept = tuple(size != 1 for size in spec.batch_of("kernel", arrays["kernel"]))
    op = Op(spec.linear(), tuple(operands), ("dkernel",), kept)
    return plan(Call(kernel_grad_p, op, operands, call.device)).offers[0].name == _ON_PATCHES


def _equivalents(call: Call) -> Iterator[Offer]:
    """Rewrites into a convolution of another kind, whose kernels may suit the sizes better."""
    primitive, op, arrays = call.primitive, call.op, call.arrays
    ins, _, outs = channels(arrays)
    if op.implementation is not None or not is_plain(primitive, op):
        return
    if call.is_priced and has_patches(op, arrays, call.device.platform) and _families(call).offers:
        is_shared = primitive.direction == "forward" and _trains_on_patches(call)
        yield Offer(_ON_PATCHES, expand=partial(on_patches, primitive), is_shared=is_shared)
    if op.spec.replaces_lax:
        return
    if ins == 1 < outs:
        yield Offer("repeated channels", expand=partial(on_repeated_channels, primitive))
    if primitive.direction != "forward" and xla_forms.is_last_layer(op.spec, arrays):
        yield Offer("x and dy in each other's place", expand=mirrored)


def _without_labels(call: Call) -> Iterator[Offer]:
    """Holes need no labels if they hold zeros, and XLA's own convolution can then run the call."""
    is_product = call.primitive.direction not in ("tangent", "backward")
    has_holes = call.op.spec.holes and "regions" in call.arrays
    if has_holes and is_product and call.op.implementation in (None, "xla"):
        yield Offer("zeros in the holes", expand=partial(with_zeros_in_holes, call.primitive))


def _as_floats(call: Call) -> Iterator[Offer]:
    """For int8 on a device that has only float kernels."""
    is_free = is_quantized(call.arrays) and call.op.implementation is None and call.is_priced
    if is_free and suits_float32(call.op.spec, call.arrays) and not _families(call).offers:
        yield Offer("sums in float32", expand=in_float32)


def conv_offers(call: Call) -> Plan:
    families, refusals = _families(call)
    # The drop-in's other way is lax's convolution, which is far slower with one channel a group.
    if families and call.op.spec.replaces_lax and not xla_forms.has_own_operation(call.arrays):
        return Plan([*families, *_parts(call)], refusals)
    others = (_without_labels, _forms, _parts, _equivalents, _as_floats)
    return Plan(families + [offer for find in others for offer in find(call)], refusals)
