"""Splits a call over devices.

XLA cannot see into a custom call, and would run all of it on every device. So it is told which axes
are independent, and once it has propagated shardings it asks for the program of one shard.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jax_rrconv._src.core.compat import keeping_types
from jax_rrconv._src.core.spec import Shape
from jax_rrconv._src.version import __version__

# For each axis of an array: the independent axis of the problem that it runs along, if any.
Factors = list[str | None]
MeshAxes = tuple[str, ...]
_CHANNELS = ("groups", "ins", "outs")


class Split(NamedTuple):
    factors: Sequence[Factors]  # of each operand and then each result
    # The size of a factor, where an array's axis along it may be a multiple of that.
    parts: dict[str, int]
    # The call on one shard, given the mesh axes that split each factor.
    run: Callable[..., list[jax.Array]]
    description: str  # all that `run` depends on
    # For each result: whether the shards of a factor that it lacks hold parts of a sum, or copies.
    sums: Sequence[bool]


def _rule(split: Split, arrays: Sequence[Any], operands: int) -> dict[str, Any]:
    """In einsum's notation. Each other axis has a name of its own, so no sharding crosses it.

    Before a stride, a spatial axis is the product of its factor and that stride.
    """
    parts, factors, sizes, bare = split.parts, split.factors, {}, set()

    def term(own_name: str, factor: str | None, size: int) -> str:
        if factor not in parts or size == parts[factor]:
            bare.add(factor)
            return factor or own_name
        sizes[factor], sizes[own_name] = parts[factor], size // parts[factor]
        return f"({factor} {own_name})"

    terms = [
        " ".join(term(f"whole{i}_{j}", names[j], size) for j, size in enumerate(array.shape))
        for i, (array, names) in enumerate(zip(arrays, factors, strict=True))
    ]
    rule = f"{', '.join(terms[:operands])} -> {', '.join(terms[operands:])}"
    return {"sharding_rule": rule, **{n: size for n, size in sizes.items() if n not in bare}}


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


def _assign(split: Split, mesh: Mesh, arrays: Sequence[Any]) -> dict[str, MeshAxes]:
    """Gives each factor the widest split that an array has for it. Channels choose last."""
    parts, factors = split.parts, split.factors
    offers = [
        (factor, axes, parts.get(factor, size))
        for array, names in zip(arrays, factors, strict=True)
        if array.sharding is not None
        for factor, axes, size in zip(names, _mesh_axes(mesh, array), array.shape, strict=True)
        if factor is not None and axes
    ]
    ways = partial(_ways, mesh)
    assigned: dict[str, MeshAxes] = {}
    for factor, axes, size in sorted(offers, key=lambda o: (o[0] in _CHANNELS, -ways(o[1]))):
        is_free = factor not in assigned and set(axes).isdisjoint(sum(assigned.values(), ()))
        # XLA fills an uneven split with garbage, which a sum over the batch would take in.
        if is_free and size % ways(axes) == 0:
            assigned[factor] = axes
    return assigned


def _partition(
    split: Split,
    devices: Sequence[Any],
    _: Mesh,
    operands: Sequence[Any],
    results: Sequence[Any],
) -> tuple[Any, ...]:
    arrays, count, factors = [*operands, *results], len(operands), split.factors
    mesh = _common_mesh(devices, [array for array in arrays if array.sharding is not None])
    assigned = _assign(split, mesh, arrays)
    shardings = [
        NamedSharding(mesh, PartitionSpec(*(assigned.get(f) if f else None for f in names)))
        for names in factors
    ]
    summed = [
        tuple(name for factor, axes in assigned.items() if factor not in names for name in axes)
        if is_sum
        else ()
        for names, is_sum in zip(factors[count:], split.sums, strict=True)
    ]
    manual = mesh.abstract_mesh.update_axis_types(dict.fromkeys(mesh.axis_names, AxisType.Manual))

    def shard(*parts: jax.Array) -> list[jax.Array]:
        with jax.sharding.use_abstract_mesh(manual), keeping_types(parts):
            sums = zip(split.run(assigned, *parts), summed, strict=True)
            return [lax.psum(part, axes) if axes else part for part, axes in sums]

    return mesh, shard, shardings[count:], tuple(shardings[:count])


def call(split: Split, devices: Sequence[Any], *operands: jax.Array) -> list[jax.Array]:
    """To be traced in a context from `compat.with_device_assignment`, with its devices."""
    whole = partial(split.run, {})
    arrays = [*operands, *jax.eval_shape(whole, *operands)]
    partition = partial(_partition, split, devices)
    unplaced = [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in arrays[len(operands) :]]
    partitioned = custom_partitioning(lambda *arrays: whole(*arrays))
    partitioned.def_partition(
        partition,
        # Without Shardy. The results that it is given have no shardings yet.
        infer_sharding_from_operands=lambda mesh, given, _: partition(mesh, given, unplaced)[2],
        decode_shardings=False,
        **_rule(split, arrays, len(operands)),
    )
    # The program holds only the address of the callback, so the persistent cache would give one
    # executable to calls that differ in an option. This text puts them in its key.
    with set_xla_metadata(jax_rrconv=f"{__version__} {split.description}"):
        return partitioned(*operands)
