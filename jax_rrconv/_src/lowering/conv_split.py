"""How a convolution splits: along its batch axes, its groups and its spatial axes.

A spatial axis counts as independent if it lines up. A shard then first gets its neighbours' halos.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax

from jax_rrconv._src.core.normalize import counts_taps
from jax_rrconv._src.core.operation import Operation
from jax_rrconv._src.core.primitives import bind, forward_p, input_grad_p, is_plain
from jax_rrconv._src.core.region_pool import POOL_DEFINITIONS
from jax_rrconv._src.core.roles import LABELS, ROLES, Axes
from jax_rrconv._src.core.spec import Op, Spec
from jax_rrconv._src.core.window import Window
from jax_rrconv._src.lowering.partitioning import Factors, MeshAxes, Split

# The axes that run along the channels of a group.
_WITHIN_GROUPS = {
    Axes.INPUT: {-1: "ins"},
    Axes.KERNEL: {-3: "ins", -1: "outs"},
    **{axes: {-1: "outs"} for axes in (Axes.SUMS, Axes.OUTPUT, Axes.CHANNELS)},
}


def _splits_within_groups(primitive: Operation, op: Op, family: str | None) -> tuple[str, ...]:
    """Where the rule stands in for XLA's partitioner, it splits the channels that XLA would."""
    if family is not None or not is_plain(primitive, op):
        return ()
    return ("outs",) if op.has_epilogue else ("ins", "outs")


def _factors(op: Op, within_groups: tuple[str, ...], role: str, array: Any) -> Factors:
    batch = op.spec.batch_of(role, array)
    factors: Factors = [None if size == 1 else f"batch{i}" for i, size in enumerate(batch)]
    if ROLES[role] not in (Axes.KERNEL, Axes.CHANNELS):
        spatial = (f"space{axis}" for axis in range(op.spec.window.rank))
        factors += [name if name in _spatial_parts(op.spec) else None for name in spatial]
    factors += [None] * (array.ndim - len(factors))
    is_shared = ROLES[role] is Axes.FACTORS and array.shape[-2] == 1
    if role not in LABELS and not is_shared:
        factors[-2] = "groups"
    for axis, name in _WITHIN_GROUPS.get(ROLES[role], {}).items():
        if name in within_groups:
            factors[axis] = name
    return factors


def _spatial_parts(spec: Spec) -> dict[str, int]:
    """For each spatial axis that can be split, the most parts that it can have."""
    window, pool = spec.window, spec.pool
    sizes = (pool.window if pool else window).out_shape
    return {
        f"space{axis}": sizes[axis]
        for axis in range(window.rank)
        if window.lines_up(axis)
        and (pool is None or pool.stays_in_shards(axis))
        and sizes[axis] > 1
    }


def _of_shard(spec: Spec, assigned: dict[str, MeshAxes]) -> Spec:
    mesh_axes = tuple(assigned.get(f"space{axis}", ()) for axis in range(spec.window.rank))

    def shrink(window: Window) -> Window:
        axes = zip(window.in_shape, mesh_axes, strict=True)
        return dataclasses.replace(window, in_shape=tuple(n // lax.axis_size(a) for n, a in axes))

    pool = spec.pool and dataclasses.replace(spec.pool, window=shrink(spec.pool.window))
    names = mesh_axes if any(mesh_axes) else ()
    return dataclasses.replace(spec, window=shrink(spec.window), pool=pool, mesh_axes=names)


def split_conv(primitive: Operation, op: Op, family: str | None, avals: Sequence[Any]) -> Split:
    """``avals`` are those of the operands and results.

    ``family`` is that of the whole call, which tells builds with and without kernels apart.
    """

    def run(assigned: dict[str, MeshAxes], *operands: jax.Array) -> list[jax.Array]:
        local = dataclasses.replace(op, spec=_of_shard(op.spec, assigned))
        arrays = dict(zip(op.operands, operands, strict=True))
        # A maximum, too, would take a halo's zeros for inputs, and a transposed call's sums are
        # not whole until those of the halos have come back.
        if any(local.spec.mesh_axes) and op.spec.maximum and primitive is forward_p:
            return POOL_DEFINITIONS[primitive](local, arrays)
        is_transposed = primitive is input_grad_p and op.has_epilogue
        if any(local.spec.mesh_axes) and (counts_taps(op) or is_transposed):
            return primitive.expanded(local, arrays)
        return bind(primitive, local.spec, arrays, op.results, op.kept)

    roles = zip(op.operands + op.results, avals, strict=True)
    within_groups = _splits_within_groups(primitive, op, family)
    factors = [_factors(op, within_groups, role, aval) for role, aval in roles]
    sums = [role not in ("factors", "winners") for role in op.results]
    return Split(factors, _spatial_parts(op.spec), run, f"{primitive} {family} {op}", sums)
