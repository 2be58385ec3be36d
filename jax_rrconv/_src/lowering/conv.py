"""Runs a convolution as its offer says."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax

from jax_rrconv._src.backends import custom_call, xla
from jax_rrconv._src.core.derivatives import select
from jax_rrconv._src.core.marks import axes_at_risk, convolution_axes_at_risk, unsplit
from jax_rrconv._src.core.region_pool import POOL_DEFINITIONS
from jax_rrconv._src.core.roles import ROLES, Axes
from jax_rrconv._src.core.slices import SHORT_WINDOW
from jax_rrconv._src.core.spec import (
    Arrays,
    Op,
    accumulator,
    channels,
    operand_dtype,
    rounded,
    value_dtype,
)
from jax_rrconv._src.lowering import partitioning
from jax_rrconv._src.lowering.batch_folding import BatchFold
from jax_rrconv._src.lowering.conv_offers import conv_offers, folded_types, with_images_first
from jax_rrconv._src.lowering.conv_split import split_conv
from jax_rrconv._src.lowering.plan import KINDS, Call, Kind, Offer, plan


def _scratch_bytes(call: Call, offer: Offer) -> int:
    call = with_images_first(call, offer.images_first)
    direction, types = call.primitive.direction, folded_types(call)
    return custom_call.scratch_bytes(call.device, direction, call.op.spec, types)


def _keeps_sums_apart(call: Call) -> bool:
    """Whether to keep XLA from fusing other passes into the sums of a kernel gradient's taps.

    On a GPU that fusion takes 2 to 7 times as long as the passes apart, except with one channel and
    on sequences with two.
    """
    is_slow = channels(call.arrays)[1] > (1 if call.op.spec.window.rank > 1 else 2)
    return call.device.platform == "cuda" and call.primitive.direction == "kernel_grad" and is_slow


def _run_whole(call: Call, offer: Offer, arrays: Arrays) -> list[jax.Array]:
    arrays = {role: rounded(a, operand_dtype(role, arrays)) for role, a in arrays.items()}
    if offer.expand is not None:
        return offer.expand(call.op, arrays)
    if offer.form == "maximum":
        return POOL_DEFINITIONS[call.primitive](call.op, arrays)
    call = with_images_first(call, offer.images_first)
    op, direction, shapes = call.op, call.primitive.direction, call.op.result_shapes(arrays)
    if offer.form == "taps" and _keeps_sums_apart(call):
        arrays |= {role: jax.lax.optimization_barrier(arrays[role]) for role in ("x", "dy")}
    if offer.form in xla.TAP_METHODS:
        (shape,) = shapes.values()
        return [xla.compute(offer.form, direction, op.spec, arrays, shape, op.kept)]
    fold, types = BatchFold(op, arrays), select(folded_types(call), *op.results)
    folded = {role: fold.fold(array) for role, array in arrays.items()}
    if offer.form is None:
        results = custom_call.call(direction, op.spec, folded, types, _scratch_bytes(call, offer))
    else:
        if (call.device.platform, offer.form, direction) == ("cpu", "dot", "kernel_grad"):
            # Under vmap, XLA's product with a transposed left operand may sum in bfloat16.
            folded = {role: a.astype(accumulator(a.dtype)) for role, a in folded.items()}
        results = {
            role: xla.compute(offer.form, direction, op.spec, folded, t.shape).astype(t.dtype)
            for role, t in types.items()
        }
    return [fold.unfold(results[role], shape) for role, shape in shapes.items()]


def _left_to_xla(call: Call, offer: Offer) -> tuple[Offer, set[int]]:
    """The offer for XLA's partitioner, and the spatial axes that it must not split."""
    spec, window = call.op.spec, call.op.spec.window
    axes = axes_at_risk(window) | (axes_at_risk(spec.pool.window) if spec.pool else set())
    if offer.form is not None:
        offer = next(other for other in plan(call).offers if other.form)
    if offer.form != "conv":
        return offer, axes
    at_risk = convolution_axes_at_risk(window, call.arrays.values())
    if at_risk == axes or spec.replaces_lax or window.taps > SHORT_WINDOW:
        return offer, at_risk
    return dataclasses.replace(offer, form="taps"), axes


def _run(call: Call, offer: Offer, arrays: Arrays) -> list[jax.Array]:
    offer, axes = _left_to_xla(call, offer) if call.partitioned else (offer, set())

    def whole(role: str, array: jax.Array) -> jax.Array:
        if ROLES[role] in (Axes.KERNEL, Axes.CHANNELS):
            return array
        return unsplit(array, (axis - call.op.spec.role_rank(role) for axis in sorted(axes)))

    results = _run_whole(call, offer, {role: whole(role, a) for role, a in arrays.items()})
    return list(map(whole, call.op.results, results))


def _needs_partition_rule(call: Call, offers: list[Offer]) -> bool:
    """Whether XLA, left to itself, would gather what our rule splits."""
    spec, avals, offer = call.op.spec, call.arrays, offers[0]
    if spec.implementation == "xla" or call.primitive.direction == "tangent":
        return False
    # A shard has other sizes, for which a family may be the cheapest.
    if offer.form not in ("conv", "dot") and any(other.family for other in offers):
        return True
    if spec.window.modes:
        # A pool that reaches across shards is XLA's to split, and its convolution comes back here.
        pool = spec.pool
        return pool is None or all(map(pool.stays_in_shards, range(pool.window.rank)))
    if offer.form == "conv":
        at_risk = convolution_axes_at_risk(spec.window, avals.values())
        if at_risk != axes_at_risk(spec.window):
            return True
    if offer.form == "maximum":
        return bool(spec.window.taps > SHORT_WINDOW)
    if offer.form not in ("conv", "dot") or spec.replaces_lax:
        return offer.form in ("loop", "planes")
    is_folded = sum(size != 1 for size in spec.batch_shape(avals)) > 1
    return is_folded or (channels(avals)[1] > 1 and offer.form == "conv")


def _split(call: Call, offers: list[Offer], avals: Sequence[Any]) -> Callable[..., Any] | None:
    if not _needs_partition_rule(call, offers):
        return None
    return partial(partitioning.call, split_conv(call.primitive, call.op, offers[0].family, avals))


def _describe(call: Call) -> str:
    spec, arrays = call.op.spec, call.arrays
    window, (ins, groups, outs) = spec.window, channels(arrays)
    by = lambda sizes: "x".join(map(str, sizes))
    shape = (*spec.batch_shape(arrays), *window.in_shape, groups * ins)
    kind = "depthwise" if ins == outs == 1 else f"{ins} to {outs} channels"
    if groups > 1 and ins * outs > 1:
        kind = f"{groups} groups of {kind}"
    parts = [f"{value_dtype(arrays).name} {shape}", f"window {by(window.shape)}", kind]
    if max(window.strides) > 1:
        parts.append(f"strides {by(window.strides)}")
    if max(window.dilation) > 1:
        parts.append(f"dilation {by(window.dilation)}")
    if spec.pool is not None:
        parts.append(f"{by(spec.pool.window.shape)} {spec.pool.kind} pool")
    return ", ".join([*parts, "labels" if "regions" in arrays else "no labels"])


KINDS[Op] = Kind(conv_offers, _run, _split, _scratch_bytes, _describe)
