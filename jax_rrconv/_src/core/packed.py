"""Items of different sizes on one canvas."""

import dataclasses
import json
from typing import Any

import jax


def _static() -> Any:
    return dataclasses.field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Packed:
    """Items of different sizes on one canvas, as `pack` lays them out.

    It is a pytree. Where the items lie is data, so one compiled program serves every batch of the
    same shape. The items keep the order in which they were given, and unused slots follow them.

    Attributes:
        values: The canvas, ``(rows, *an item's axes)``, with zeros between the items.
        regions: int32, ``(rows, *spatial)``: the index of the item at each position, or -1.
        sizes: int32, ``(max_items, rank)``: each item's size along the spatial axes.
        valid: Bool, ``(max_items,)``; false for unused slots, whose sizes and origins are 0.
        origins: int32, ``(max_items, 1 + rank)``: each item's row, and where it starts in that.
        spatial_axes: The axes of an item that vary, in increasing order.
        align: For each of those axes, a number that divides every start.
        gap: For each, how many positions after every item are free.
        multiple_of: For each, a number that divides every size.
    """

    values: Any
    regions: Any
    sizes: Any
    valid: Any
    origins: Any
    spatial_axes: tuple[int, ...] = _static()
    align: tuple[int, ...] = _static()
    gap: tuple[int, ...] = _static()
    multiple_of: tuple[int, ...] = _static()


# An exported program that takes or gives a Packed stores its static fields under this name.
jax.export.register_pytree_node_serialization(
    Packed,
    serialized_name="jax_rrconv.Packed",
    serialize_auxdata=lambda static: json.dumps(static).encode(),
    deserialize_auxdata=lambda stored: tuple(map(tuple, json.loads(stored))),
)
