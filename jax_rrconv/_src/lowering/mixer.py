"""Plans and lowers the primitives of a token mixer, and splits them over devices."""

import dataclasses
from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
from jax import lax
from jax.interpreters import mlir

from jax_rrconv._src.backends import mixer_call, native
from jax_rrconv._src.core import compat
from jax_rrconv._src.core.mixer import (
    Mixer,
    MixerOperation,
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
from jax_rrconv._src.core.spec import Arrays, ForcedFamily, Shaped
from jax_rrconv._src.lowering import partitioning, platforms
from jax_rrconv._src.lowering.partitioning import Factors, MeshAxes
from jax_rrconv._src.lowering.plan import NATIVE_PLATFORMS, Plan


def plan_mixer(
    primitive: Operation, op: Mixer, arrays: Mapping[str, Shaped], device: native.Device
) -> Plan:
    """A plan without a family means: run the definition, and plan its convolutions in turn."""
    sizes = [size for array in arrays.values() for size in array.shape]
    is_forced = bool(op.forced_family)
    if primitive is mixer_tangent_p or 0 in sizes or any(map(jax.export.is_symbolic_dim, sizes)):
        return Plan(None, "the mixer's kernels have no forward mode, and need known sizes")
    if device.kernels is None:
        return Plan(None, "no native kernels run on this device")
    if isinstance(op.implementation, ForcedFamily) and not is_forced:
        return Plan(None, "another family was asked for")
    cannot, slower, scratch_bytes = mixer_call.offer_mixer(op, arrays, device)
    if cannot and is_forced:
        raise ValueError(f"implementation={op.implementation!r} cannot run: mixer {cannot}")
    if cannot or (slower and not is_forced):
        return Plan(None, "", {"mixer": cannot or slower}, frozenset([] if cannot else ["mixer"]))
    fastest = device.kernels.mixer_family() if device.platform == "cpu" else "mixer"
    reason = "the fastest family that takes this call"
    return Plan(op.forced_family or fastest, reason, scratch_bytes=scratch_bytes)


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


def _split(
    primitive: Operation, op: Mixer, arrays: Mapping[str, Shaped], chosen: Plan
) -> partitioning.Split:
    """Slices of a wider x do not line up with its shards, so its channels stay whole."""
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
    return partitioning.Split(
        [factors(role) for role in op.operands + results],
        {},
        partial(_run_shard, primitive, op),
        f"{primitive} {chosen.family} {op}",
        sums=[True] * len(results),
    )


def _lower(primitive: Operation, platform: str, ctx: Any, *operands: Any, op: Mixer) -> Any:
    avals = dict(zip(op.operands, ctx.avals_in, strict=True))
    chosen = plan_mixer(primitive, op, avals, native.find_device(platform))

    def run(*values: jax.Array) -> list[jax.Array]:
        arrays = dict(zip(op.operands, values, strict=True))
        if chosen.family is None:
            return primitive.expanded(op, arrays)
        return mixer_call.call_mixer(op, arrays, platform, chosen.scratch_bytes)

    # A mixer that runs as its definition is split by the same rule.
    can_split = platform in NATIVE_PLATFORMS and compat.can_call_back(ctx)
    if can_split and primitive is not mixer_tangent_p and all(a.size for a in ctx.avals_in):
        ctx, devices = compat.with_device_assignment(ctx)
        split_call = partial(partitioning.call, _split(primitive, op, avals, chosen), devices)
        return mlir.lower_fun(split_call, multiple_results=True)(ctx, *operands)
    return mlir.lower_fun(run, multiple_results=True)(ctx, *operands)


for _primitive in MixerOperation.every():
    platforms.register(_primitive, partial(_lower, _primitive))
