"""Plans and lowers the primitives of a token mixer, and splits them over devices."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax import lax

from jax_rrconv._src.backends import mixer_call
from jax_rrconv._src.core.mixer import (
    PER_TOKEN,
    Mixer,
    bind_mixer,
    halo,
    last_tokens,
    mixer_backward_p,
    mixer_tangent_p,
    takes_halo,
    with_halo,
)
from jax_rrconv._src.core.operation import Operation
from jax_rrconv._src.core.roles import PARAMETERS
from jax_rrconv._src.core.spec import Arrays, ForcedFamily
from jax_rrconv._src.lowering import partitioning
from jax_rrconv._src.lowering.partitioning import Factors, MeshAxes
from jax_rrconv._src.lowering.plan import KINDS, Call, Kind, Offer, Plan


def _offers(call: Call) -> Plan:
    op, device = call.op, call.device
    defined = Offer("a convolution between other passes", expand=call.primitive.expanded)
    if call.obstacle or (isinstance(op.implementation, ForcedFamily) and not op.forced_family):
        return Plan([defined], {})
    if cannot := mixer_call.mixer_limit(op, call.arrays, device)[0]:
        return Plan([] if op.forced_family else [defined], {"mixer": cannot})
    family = device.kernels.mixer_family() if device.platform == "cpu" else "mixer"
    family, work = op.forced_family or family, mixer_call.mixer_work(op, call.arrays)
    return Plan([Offer(family, device.estimate(work), work, family), defined], {})


def _scratch_bytes(call: Call, offer: Offer) -> int:
    return mixer_call.mixer_limit(call.op, call.arrays, call.device)[1] * ("dy" in call.arrays)


def _run(call: Call, offer: Offer, arrays: Arrays) -> list[jax.Array]:
    if offer.expand is not None:
        return offer.expand(call.op, arrays)
    return mixer_call.call_mixer(call.op, arrays, call.device.platform, _scratch_bytes(call, offer))


def _backward_with_halo(op: Mixer, arrays: Arrays, names: MeshAxes) -> list[jax.Array]:
    """The gradient of a shard's ``past`` goes back into the last rows of the shard before it."""
    extended = with_halo(op, arrays, names)
    *results, dpast = bind_mixer(mixer_backward_p, op, extended)
    gradients, tails = dict(zip(op.values, results, strict=True)), last_tokens(arrays)
    sources = {role: tails[role] for role in ("x", "in_gate") if role in tails}
    (returned,) = jax.vjp(lambda varied: halo(op, tails | varied, names), sources)[1](dpast)
    for role, tail in returned.items():
        whole, start = gradients[role], gradients[role].shape[-2] - tail.shape[-2]
        gradients[role] = lax.dynamic_update_slice_in_dim(
            whole, whole[..., start:, :] + tail, start, -2
        )
    return list(gradients.values())


def _run_shard(
    primitive: Operation, op: Mixer, assigned: dict[str, MeshAxes], *operands: jax.Array
) -> list[jax.Array]:
    arrays, names = dict(zip(op.operands, operands, strict=True)), assigned.get("tokens")
    if names is None:
        return bind_mixer(primitive, op, arrays)
    if not takes_halo(op, arrays):
        return primitive.expanded(dataclasses.replace(op, mesh_axes=names), arrays)
    if primitive is mixer_backward_p:
        return _backward_with_halo(op, arrays, names)
    return bind_mixer(primitive, op, with_halo(op, arrays, names))


def _split(call: Call, offers: list[Offer], _: Sequence[Any]) -> Callable[..., Any] | None:
    """A mixer that runs as its definition is split by the same rule."""
    primitive, op, arrays = call.primitive, call.op, call.arrays
    if primitive is mixer_tangent_p or 0 in call.sizes:
        return None
    # Slices of a wider x do not line up with its shards, so its channels stay whole.
    channels = "groups" if arrays["x"].shape[-1] == arrays["kernel"].shape[-1] else None
    tokens = None if "past" in arrays else "tokens"

    def factors(role: str) -> Factors:
        shape = arrays[role].shape
        if role in PARAMETERS:
            return [*[None] * (len(shape) - 1), channels]
        batch = [
            None if size == 1 else f"batch{i}"
            for i, size in enumerate(shape[: len(arrays["x"].shape) - 2])
        ]
        return [*batch, tokens] if role == "regions" else [*batch, tokens, channels]

    results = op.values if primitive is mixer_backward_p else ("x",)
    split = partitioning.Split(
        [factors(role) for role in op.operands + results],
        {},
        partial(_run_shard, primitive, op),
        f"{primitive} {offers[0].family} {op}",
        sums=[True] * len(results),
    )
    return partial(partitioning.call, split)


def _describe(call: Call) -> str:
    x, (window, count) = call.arrays["x"], call.arrays["kernel"].shape
    given = zip(PER_TOKEN[1:], call.op.offsets[1:], strict=True)
    parts = [f"{x.dtype.name} {x.shape}", f"window {window}", f"{count} channels"]
    parts += [role for role, first in given if first is not None or role in call.arrays]
    return ", ".join([*parts, "labels" if "regions" in call.arrays else "no labels"])


KINDS[Mixer] = Kind(_offers, _run, _split, _scratch_bytes, _describe)
