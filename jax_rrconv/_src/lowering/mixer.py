"""Plans and lowers the primitives of a token mixer, and splits them over devices."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax import lax

from jax_rrconv._src.backends import mixer_call
from jax_rrconv._src.core.mixer import (
    PER_TOKEN,
    Mixer,
    halo,
    last_tokens,
    mixer_backward_p,
    mixer_tangent_p,
    with_halo,
)
from jax_rrconv._src.core.operation import Operation
from jax_rrconv._src.core.parts import WHOLE
from jax_rrconv._src.core.primitives import bind_by_role
from jax_rrconv._src.core.roles import PARAMETERS
from jax_rrconv._src.core.spec import Arrays, ForcedFamily
from jax_rrconv._src.lowering import partitioning
from jax_rrconv._src.lowering.partitioning import Factors, MeshAxes
from jax_rrconv._src.lowering.plan import KINDS, Call, Kind, Offer, Plan


def refusal(op: Any, reason: str) -> dict[str, str]:
    """The same family may still run the call without its parts."""
    return {"mixer" if op.parts == WHOLE else "mixer with its parts": reason} if reason else {}


def _offers(call: Call) -> Plan:
    op, device = call.op, call.device
    defined = Offer("a convolution between other passes", expand=call.primitive.expanded)
    if call.obstacle or (isinstance(op.implementation, ForcedFamily) and not op.forced_family):
        return Plan([defined], {})
    if cannot := mixer_call.mixer_limit(op, call.arrays, device)[0]:
        return Plan([] if op.forced_family else [defined], refusal(op, cannot))
    family = op.forced_family or "mixer" + device.kernels.FAMILY_SUFFIX
    work = mixer_call.mixer_work(op, call.arrays)
    # With a token_kernel the definition has no convolution, and so no estimate.
    rivals = [] if "token_kernel" in call.arrays else [defined]
    return Plan([Offer(family, device.estimate(work), work, family), *rivals], {})


def _scratch_bytes(call: Call, offer: Offer) -> int:
    return mixer_call.mixer_limit(call.op, call.arrays, call.device)[1] * ("dy" in call.arrays)


def _run(call: Call, offer: Offer, arrays: Arrays) -> list[jax.Array]:
    if offer.expand is not None:
        return offer.expand(call.op, arrays)
    return mixer_call.call_mixer(call.op, arrays, call.device.platform, _scratch_bytes(call, offer))


def _backward_with_halo(op: Mixer, arrays: Arrays, names: MeshAxes) -> list[jax.Array]:
    """The gradient of a shard's ``past`` goes back into the last rows of the shards before it."""
    extended = with_halo(op, arrays, names)
    *results, dpast = bind_by_role(mixer_backward_p, op, extended)
    gradients, tails = dict(zip(op.values, results, strict=True)), last_tokens(op, arrays)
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
    if names is None or op.reach(arrays) == 0:
        return bind_by_role(primitive, op, arrays)
    if primitive is mixer_backward_p:
        return _backward_with_halo(op, arrays, names)
    return bind_by_role(primitive, op, with_halo(op, arrays, names))


def _split(call: Call, offers: list[Offer], _: Sequence[Any]) -> Callable[..., Any] | None:
    """A mixer that runs as its definition is split by the same rule."""
    primitive, op, arrays = call.primitive, call.op, call.arrays
    if primitive is mixer_tangent_p or 0 in call.sizes:
        return None
    # Slices of a wider x do not line up with its shards, so its channels stay whole.
    is_whole = arrays["x"].shape[-1] == arrays["kernel"].shape[-1]
    groups = op.parts.independent_groups(arrays) if is_whole else 1
    channels, tokens = "groups" if groups > 1 else None, None if "past" in arrays else "tokens"

    def factors(role: str) -> Factors:
        shape, rank = arrays[role].shape, len(arrays["x"].shape) - 2
        if role in PARAMETERS:
            return [*[None] * (len(shape) - 1), channels]
        batch = [None if size == 1 else f"batch{i}" for i, size in enumerate(shape[:rank])]
        rest = {"regions": [], "token_kernel": [None, channels]}.get(role, [channels])
        return [*batch, tokens, *rest]

    results = op.values if primitive is mixer_backward_p else ("x",) * len(op.parts.heads)
    split = partitioning.Split(
        [factors(role) for role in op.operands + results],
        {"groups": groups},
        partial(_run_shard, primitive, op),
        f"{primitive} {offers[0].family} {op}",
        sums=[True] * len(results),
    )
    return partial(partitioning.call, split)


def describe_options(op: Any, arrays: Arrays) -> list[str]:
    """Those that a mixer and an update share."""
    options = {
        f"dilation {op.dilation}": op.dilation > 1,
        "token_kernel": "token_kernel" in arrays,
        f"{len(op.parts.heads)} parts": op.parts.cuts,
        "l2_norm": any(op.parts.heads),
    }
    return [name for name, is_given in options.items() if is_given]


def _describe(call: Call) -> str:
    x, (window, count) = call.arrays["x"], call.arrays["kernel"].shape
    given = zip(PER_TOKEN[1:], call.op.offsets[1:], strict=True)
    parts = [f"{x.dtype.name} {x.shape}", f"window {window}", f"{count} channels"]
    parts += [role for role, first in given if first is not None or role in call.arrays]
    parts += describe_options(call.op, call.arrays)
    return ", ".join([*parts, "labels" if "regions" in call.arrays else "no labels"])


KINDS[Mixer] = Kind(_offers, _run, _split, _scratch_bytes, _describe)
