"""Plans and runs statistics within regions, and splits them over devices."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax import lax

from jax_rrconv._src.backends import xla_forms
from jax_rrconv._src.backends.statistic_call import Steps
from jax_rrconv._src.core.operation import Operation
from jax_rrconv._src.core.primitives import bind_by_role
from jax_rrconv._src.core.region_norm import BY_CHANNEL, differentiable, norm_backward_p, norm_p
from jax_rrconv._src.core.spec import Arrays, forced_name
from jax_rrconv._src.core.statistics import Statistic, broadcast_p, reduce_p
from jax_rrconv._src.lowering import partitioning
from jax_rrconv._src.lowering.partitioning import Factors, MeshAxes
from jax_rrconv._src.lowering.plan import KINDS, Call, Kind, Offer, Plan

_NORM_STEPS: dict[Operation, tuple[str, ...]] = {
    norm_p: ("moments", "normalize"),
    norm_backward_p: ("gradient_means", "input_grad"),
}


def _steps(call: Call) -> Steps:
    step = "broadcast" if call.primitive is broadcast_p else call.op.reduction
    return Steps(call.op, _NORM_STEPS.get(call.primitive, (step,)), call.arrays, call.device)


def _offers(call: Call) -> Plan:
    op, device, forced = call.op, call.device, forced_name(call.op.implementation)
    is_plain = call.primitive in (reduce_p, broadcast_p) and op.reduction != "mean"
    if is_plain:
        is_allowed = op.implementation in (None, "xla") or 0 in call.sizes
        others = [Offer("xla:taps", form="taps", is_fallback=call.lacks_kernels)] * is_allowed
    else:
        others = [Offer("sums and broadcasts", expand=call.primitive.expanded)]
    if call.obstacle or op.reduction == "mean":
        return Plan(others, {})
    if forced and forced.partition("-")[0] != "regions":
        return Plan([], {forced: "takes no statistics"})
    steps = _steps(call)
    if cannot := steps.limit():
        return Plan(others, {"regions": cannot})

    family, work = forced or "regions" + device.kernels.FAMILY_SUFFIX, steps.work("regions")
    ours = device.estimate(work)
    if call.primitive is broadcast_p and not op.is_gradient:
        # XLA fuses its gather into what follows, which saves writing the result and reading it.
        ours += device.estimate(xla_forms.passes(0, 2 * work.counts["bytes"]))
    offers = [Offer(family, ours, work, family)]
    # On a GPU, XLA's scatter sums in no fixed order.
    if is_plain and others and (call.primitive is broadcast_p or device.platform == "cpu"):
        work = steps.work("xla:regions")
        offers.append(Offer("xla:taps", device.estimate(work), work, form="taps"))
    return Plan(offers, {})


def _run(call: Call, offer: Offer, arrays: Arrays, space: MeshAxes = ()) -> list[jax.Array]:
    if offer.family is None:
        return call.primitive.expanded(call.op, arrays)
    results = _steps(call._replace(arrays=arrays)).run(arrays, space)
    types = call.primitive.result_types(*map(jax.typeof, arrays.values()), op=call.op)
    return [result.reshape(like.shape) for result, like in zip(results, types, strict=True)]


def _run_shard(
    call: Call, offer: Offer, assigned: dict[str, MeshAxes], *operands: jax.Array
) -> list[jax.Array]:
    """Shards of space exchange only their statistics."""
    primitive, op, arrays = call.primitive, call.op, dict(zip(call.arrays, operands, strict=True))
    space = sum((axes for factor, axes in assigned.items() if factor.startswith("space")), ())
    if space and primitive in _NORM_STEPS:
        return _run(call, offer, arrays, space)
    results = bind_by_role(primitive, op, arrays)
    if not (space and primitive is reduce_p):
        return results
    if op.reduction == "sum":
        return list(lax.psum(results, space))
    # A NaN must win, which XLA's all-reduce does not promise.
    extremes = lax.all_gather(results[0], space)
    return [getattr(extremes, op.reduction)(0), lax.psum(results[1], space)]


def _split(call: Call, offers: list[Offer], _: Sequence[Any]) -> Callable[..., Any] | None:
    primitive, op, arrays = call.primitive, call.op, call.arrays
    if 0 in call.sizes or offers[0].expand:
        return None
    batch: Factors = [f"batch{i}" for i in range(arrays["regions"].ndim - op.rank)]
    positions: Factors = [*batch, *(f"space{i}" for i in range(op.rank))]
    by_role: dict[str, Factors] = {
        "regions": positions,
        "values": [*batch, None, "groups"],
        "sizes": [*batch, None],
        "moments": [*batch, None, "groups", None],
    }
    for role in arrays.keys() & BY_CHANNEL:
        by_role[f"d{role}"] = [*batch, "groups"]
        by_role[role] = by_role[f"d{role}"][-arrays[role].ndim :]
    results = {
        reduce_p: ["values", "sizes"],
        broadcast_p: ["y"],
        norm_p: ["y", "moments"],
        norm_backward_p: [f"d{role}" for role in differentiable(arrays)],
    }[primitive]
    split = partitioning.Split(
        [by_role.get(role, [*op.laid_out(positions, "groups")]) for role in (*arrays, *results)],
        {"groups": _steps(call).sizes[-1]},
        partial(_run_shard, call, offers[0]),
        f"{primitive} {offers[0].family} {op}",
        sums=[primitive is norm_backward_p] * len(results),
    )
    return partial(partitioning.call, split)


def _describe(call: Call) -> str:
    op, steps = call.op, _steps(call)
    channels, _, groups = steps.sizes[2:]
    what = f"norm in {groups} groups" if call.primitive in _NORM_STEPS else steps.names[0]
    shape = op.laid_out(call.arrays["regions"].shape, channels)
    return f"{op.dtype.name} {shape}, {what} of {op.count} regions"


KINDS[Statistic] = Kind(
    _offers, _run, _split, lambda call, _: _steps(call).scratch_bytes(), _describe
)
