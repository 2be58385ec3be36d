"""Splits a primitive over devices, along its batch axes, its groups and its spatial axes.

XLA cannot see into a custom call, and would run all of it on every device. So it is told which axes
are independent, and once it has propagated shardings it asks for the program of one shard. A
spatial axis counts as independent if it lines up: a shard then first gets its neighbours' halos.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jax_rrconv._src.core import compat
from jax_rrconv._src.core.primitives import bind_with_border
from jax_rrconv._src.core.roles import LABELS, ROLES, Axes
from jax_rrconv._src.core.spec import Op, Shape, Spec
from jax_rrconv._src.core.window import Window
from jax_rrconv._src.version import __version__

# For each axis of an array: the independent axis of the problem that it runs along, if any.
Factors = list[str | None]
MeshAxes = tuple[str, ...]


def _factors(op: Op, role: str, array: Any) -> Factors:
    batch = op.spec.batch_of(role, array)
    factors: Factors = [None if size == 1 else f"batch{i}" for i, size in enumerate(batch)]
    if ROLES[role] not in (Axes.KERNEL, Axes.CHANNELS):
        spatial = (f"space{axis}" for axis in range(op.spec.window.rank))
        factors += [name if name in _spatial_parts(op.spec) else None for name in spatial]
    factors += [None] * (array.ndim - len(factors))
    if role not in LABELS:
        factors[-2] = "groups"
    return factors


def _spatial_parts(spec: Spec) -> dict[str, int]:
    """For each spatial axis that can be split, the most parts that it can have."""
    window, pool = spec.window, spec.pool
    return {
        f"space{axis}": (pool.window if pool else window).out_shape[axis]
        for axis in range(window.rank)
        if window.lines_up(axis) and (pool is None or pool.stays_in_shards(axis))
    }


def _rule(
    spec: Spec, arrays: Sequence[Any], factors: Sequence[Factors], operands: int
) -> dict[str, Any]:
    """In einsum's notation. Each other axis has a name of its own, so no sharding crosses it.

    Before a stride, a spatial axis is the product of its factor and that stride.
    """
    parts, sizes = _spatial_parts(spec), {}

    def term(own_name: str, factor: str | None, size: int) -> str:
        if factor not in parts or size == parts[factor]:
            return factor or own_name
        sizes[factor], sizes[own_name] = parts[factor], size // parts[factor]
        return f"({factor} {own_name})"

    terms = [
        " ".join(term(f"whole{i}_{j}", names[j], size) for j, size in enumerate(array.shape))
        for i, (array, names) in enumerate(zip(arrays, factors, strict=True))
    ]
    rule = f"{', '.join(terms[:operands])} -> {', '.join(terms[operands:])}"
    return {"sharding_rule": rule, **{n: size for n, size in sizes.items() if n not in parts}}


def _of_shard(spec: Spec, mesh: Mesh, assigned: dict[str, MeshAxes]) -> Spec:
    mesh_axes = tuple(assigned.get(f"space{axis}", ()) for axis in range(spec.window.rank))

    def shrink(window: Window) -> Window:
        axes = zip(window.in_shape, mesh_axes, strict=True)
        return dataclasses.replace(window, in_shape=tuple(n // _ways(mesh, a) for n, a in axes))

    pool = spec.pool and dataclasses.replace(spec.pool, window=shrink(spec.pool.window))
    return dataclasses.replace(spec, window=shrink(spec.window), pool=pool, mesh_axes=mesh_axes)


def _ways(mesh: Mesh, axes: MeshAxes) -> int:
    return math.prod(mesh.shape[name] for name in axes)


def _prime_shapes(count: int) -> Iterator[Shape]:
    """Each order of the prime factors of ``count``."""
    if count == 1:
        yield ()
    for size in range(2, count + 1):
        if count % size == 0 and all(size % divisor for divisor in range(2, size)):
            yield from ((size, *rest) for rest in _prime_shapes(count // size))


def _mesh_axes(mesh: Mesh, array: Any) -> list[MeshAxes]:
    """For each axis of an array, the mesh axes along which its block moves, major first."""
    blocks = array.sharding.devices_indices_map((mesh.size,) * array.ndim)
    moves = []
    for name, unit in zip(mesh.axis_names, np.eye(mesh.devices.ndim, dtype=int), strict=True):
        starts = [part.start or 0 for part in blocks[mesh.devices[tuple(unit)]]]
        if any(starts):
            moves.append((max(starts), np.argmax(starts), name))
    moves.sort(reverse=True)
    return [tuple(name for _, moved, name in moves if moved == axis) for axis in range(array.ndim)]


def _common_mesh(devices: Sequence[Any], arrays: Sequence[Any]) -> Mesh:
    """A mesh that spells the arrays' shardings: every mesh splits into axes of prime size.

    Where none does, any mesh still gives right results, since XLA reshards to what it is told.
    """
    for shape in _prime_shapes(len(devices)):
        mesh = Mesh(np.reshape(devices, shape), [f"axis{i}" for i in range(len(shape))])
        named = lambda a, mesh=mesh: NamedSharding(mesh, PartitionSpec(*_mesh_axes(mesh, a)))
        if all(named(array).is_equivalent_to(array.sharding, array.ndim) for array in arrays):
            break
    return mesh


def _assign(
    spec: Spec, mesh: Mesh, arrays: Sequence[Any], factors: Sequence[Factors]
) -> dict[str, MeshAxes]:
    """Gives each factor the widest split that an array has for it. Groups choose last."""
    parts = _spatial_parts(spec)
    offers = [
        (factor, axes, parts.get(factor, size))
        for array, names in zip(arrays, factors, strict=True)
        if array.sharding is not None
        for factor, axes, size in zip(names, _mesh_axes(mesh, array), array.shape, strict=True)
        if factor is not None and axes
    ]
    ways = partial(_ways, mesh)
    assigned: dict[str, MeshAxes] = {}
    for factor, axes, size in sorted(offers, key=lambda o: (o[0] == "groups", -ways(o[1]))):
        is_free = factor not in assigned and set(axes).isdisjoint(sum(assigned.values(), ()))
        # XLA fills an uneven split with garbage, which a sum over the batch would take in.
        if is_free and size % ways(axes) == 0:
            assigned[factor] = axes
    return assigned


def _partition(
    primitive: Primitive,
    op: Op,
    devices: Sequence[Any],
    factors: Sequence[Factors],
    _: Mesh,
    operands: Sequence[Any],
    results: Sequence[Any],
) -> tuple[Any, ...]:
    arrays, count = [*operands, *results], len(operands)
    mesh = _common_mesh(devices, [array for array in arrays if array.sharding is not None])
    assigned = _assign(op.spec, mesh, arrays, factors)
    shardings = [
        NamedSharding(mesh, PartitionSpec(*(assigned.get(f) if f else None for f in names)))
        for names in factors
    ]
    summed = [
        tuple(name for factor, axes in assigned.items() if factor not in names for name in axes)
        for names in factors[count:]
    ]
    manual = mesh.abstract_mesh.update_axis_types(dict.fromkeys(mesh.axis_names, AxisType.Manual))

    def shard(*parts: jax.Array) -> list[jax.Array]:
        with jax.sharding.use_abstract_mesh(manual):
            local = dataclasses.replace(op, spec=_of_shard(op.spec, mesh, assigned))
            named = dict(zip(op.operands, parts, strict=True))
            sums = zip(bind_with_border(primitive, local, named), summed, strict=True)
            return [lax.psum(part, axes) if axes else part for part, axes in sums]

    return mesh, shard, shardings[count:], tuple(shardings[:count])


def lower(
    primitive: Primitive, op: Op, family: str | None, ctx: Any, operands: Sequence[Any]
) -> Any:
    """``family`` is that of the whole call, which tells builds with and without kernels apart."""
    ctx, devices = compat.with_device_assignment(ctx)
    roles, avals = op.operands + op.results, [*ctx.avals_in, *ctx.avals_out]
    factors = [_factors(op, role, aval) for role, aval in zip(roles, avals, strict=True)]
    partition = partial(_partition, primitive, op, devices, factors)
    call = custom_partitioning(lambda *arrays: primitive.bind(*arrays, op=op))
    call.def_partition(
        partition,
        infer_sharding_from_operands=lambda *args: partition(*args)[2],  # without Shardy
        decode_shardings=False,
        **_rule(op.spec, avals, factors, len(operands)),
    )

    def described(*arrays: jax.Array) -> Any:
        # The program holds only the address of the callback, so the persistent cache would give
        # one executable to calls that differ in an option. This text puts them in its key.
        with set_xla_metadata(jax_rrconv=f"{__version__} {primitive} {family} {op}"):
            return call(*arrays)

    return mlir.lower_fun(described, multiple_results=True)(ctx, *operands)
