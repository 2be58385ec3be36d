"""The values of a function under `per_item`, and how each is laid out.

A value that all items share is a plain array. Any other is a `Value`, whose data has one more axis
in front than an item's:

- *On the canvas*, that axis has the rows. The varying axes are those of a grid, which is the
  value's `Place`. Attention's scores have two places, one for queries and one for keys, and belong
  to an item where both do.
- *Stacked*, it has the items, and varying axes are padded to their bounds. That serves for a value
  with no varying axes, and for whatever has no place on the canvas.

Data that belongs to no item is arbitrary, even NaN, and so is its cotangent. Whatever sums over
positions, in either direction, must select first.
"""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_rrconv._src.transforms.items import Grid, Items
from jax_rrconv._src.transforms.sizes import Dim, Shape, Size, varying_axes

Factors = tuple[Dim, ...]


class Place(NamedTuple):
    """Axes of a value that together span a grid."""

    axes: tuple[int, ...]
    # For each, the sizes of the grid and the constants that a reshape has merged into it.
    factors: tuple[Factors, ...]

    @property
    def grid(self) -> Grid:
        sizes = (f for factors in self.factors for f in factors if isinstance(f, Size))
        return tuple(sorted(sizes, key=lambda size: size.axes))

    @property
    def is_plain(self) -> bool:
        return all(len(factors) == 1 for factors in self.factors)

    def moved(self, to: Mapping[int, int] | Sequence[int]) -> "Place":
        pairs = sorted(zip((to[axis] for axis in self.axes), self.factors, strict=True))
        return Place(*map(tuple, zip(*pairs, strict=True)))


class Layout(NamedTuple):
    shape: Shape  # for one item
    places: tuple[Place, ...] = ()  # none if it is stacked

    def moved(self, shape: Shape, to: Mapping[int, int] | Sequence[int]) -> "Layout":
        """The same places in another shape. ``to`` says where each varying axis goes."""
        return Layout(tuple(shape), tuple(sorted(place.moved(to) for place in self.places)))

    def like(self, shape: Shape) -> "Layout":
        """The same for a shape with the same varying axes, in the same order."""
        return self.moved(
            shape, dict(zip(varying_axes(self.shape), varying_axes(shape), strict=True))
        )

    def factors(self, axis: int) -> Factors:
        found = (p.factors[p.axes.index(axis)] for p in self.places if axis in p.axes)
        return next(found, (self.shape[axis],))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Value:
    data: Any
    layout: Layout = dataclasses.field(metadata={"static": True})

    shape = property(lambda self: self.layout.shape)
    places = property(lambda self: self.layout.places)
    dtype = property(lambda self: self.data.dtype)


Operand = Any  # a Value, or an array that all items share


def is_float(x: Any) -> bool:
    return x.dtype in (jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64)


def data_of(x: Operand) -> Any:
    return x.data if isinstance(x, Value) else x


def places_of(x: Operand) -> tuple[Place, ...]:
    return x.places if isinstance(x, Value) else ()


def spans_grid(items: Items, sizes: Iterable[Dim]) -> bool:
    sizes = [size for size in sizes if isinstance(size, Size)]
    axes = sorted(axis for size in sizes for axis in size.axes)
    is_line_or_box = len(sizes) in (1, items.rank)
    return axes == list(range(items.rank)) and is_line_or_box and all(map(items.extent, sizes))


def layout_for(items: Items, shape: Shape, preferred: Iterable[Place] = ()) -> Layout:
    """On the canvas if the shape has a place there. Operands' places save moving them."""
    places: list[Place] = []
    for place in preferred:
        if all(set(place.axes).isdisjoint(other.axes) for other in places):
            places.append(place)
    taken, pending = {axis for place in places for axis in place.axes}, []
    for axis in sorted(set(varying_axes(shape)) - taken):
        pending.append((axis, items.merged.get(shape[axis], (shape[axis],))))
        if spans_grid(items, (size for _, factors in pending for size in factors)):
            places.append(Place(*map(tuple, zip(*pending, strict=True))))
            pending = []
    return Layout(tuple(shape), () if pending or len(places) > 2 else tuple(sorted(places)))


def extent_of(items: Items, factor: Dim) -> int:
    return (items.extent(factor) or 0) if isinstance(factor, Size) else factor


def data_shape(items: Items, layout: Layout) -> tuple[int, ...]:
    if not layout.places:
        return items.count, *(items.bound(n) if isinstance(n, Size) else n for n in layout.shape)
    axes = map(layout.factors, range(len(layout.shape)))
    return items.rows, *(math.prod(extent_of(items, f) for f in factors) for factors in axes)


def from_grid(items: Items, layout: Layout, place: Place, array: jax.Array) -> jax.Array:
    """An array of ``(rows, *grid)``, with the axes to broadcast against the layout's data."""
    factors = [f for factors in place.factors for f in factors]
    split = len(array), *(extent_of(items, f) for f in factors)
    order = [1 + place.grid.index(f) for f in factors if isinstance(f, Size)]
    dims = [1 + i for i, f in enumerate(factors) if isinstance(f, Size)]
    array = lax.broadcast_in_dim(array.transpose(0, *order), split, (0, *dims))
    extents = enumerate(data_shape(items, layout)[1:])
    return array.reshape(len(array), *(n if axis in place.axes else 1 for axis, n in extents))


def labels(items: Items, layout: Layout) -> jax.Array:
    """The label of each element, or -1. Like all below, it broadcasts against the data."""

    def find() -> jax.Array:
        if layout.places:
            first, *others = (
                from_grid(items, layout, p, items.labels(p.grid)) for p in layout.places
            )
            return jnp.where(first == others[0], first, -1) if others else first
        index = _along(jnp.arange(items.count, dtype=jnp.int32), 0, layout)
        inside = _along(items.valid, 0, layout)
        for axis in varying_axes(layout.shape):
            ends = _along(items.size(layout.shape[axis]), 0, layout)
            inside &= coordinate(items, layout, axis) < ends
        return jnp.where(inside, index, -1)

    key = layout.places, *(n if isinstance(n, Size) else 1 for n in layout.shape)
    return items.remember(key, find)


def _along(vector: Any, axis: int, layout: Layout) -> jax.Array:
    return jnp.reshape(vector, [-1 if i == axis else 1 for i in range(1 + len(layout.shape))])


def lookup(items: Items, layout: Layout, table: Any, place: Place | None = None) -> jax.Array:
    """Gives each element its item's entry of a vector. Others get any entry."""
    if not layout.places:
        return _along(table, 0, layout)
    place = place or layout.places[0]
    entries = jnp.asarray(table).at[items.owners(items.labels(place.grid))]
    return from_grid(items, layout, place, entries.get(mode="clip", wrap_negative_indices=False))


def coordinate(items: Items, layout: Layout, axis: int) -> jax.Array:
    """The index that each element has along an axis of its item."""
    extent = data_shape(items, layout)[1 + axis]
    position = _along(jnp.arange(extent, dtype=jnp.int32), 1 + axis, layout)
    place = next((place for place in layout.places if axis in place.axes), None)
    if place is None:
        return position
    index: Any = None
    for factor in layout.factors(axis):
        extent //= extent_of(items, factor)
        part, size = position // extent % extent_of(items, factor), factor
        if isinstance(factor, Size):
            part -= lookup(items, layout, items.start(factor), place)
            size = lookup(items, layout, items.size(factor), place)
        index = part if index is None else index * size + part
    return index


def masked(items: Items, layout: Layout, data: Any, fill: Any = 0) -> jax.Array:
    """With ``fill`` wherever it belongs to no item. No cotangent passes there."""
    return jnp.where(labels(items, layout) >= 0, data, jnp.asarray(fill, data.dtype))


def full(items: Items, layout: Layout, data: Any) -> Value:
    return Value(jnp.broadcast_to(data, data_shape(items, layout)), layout)


def transposed(x: Operand, order: Sequence[int]) -> Operand:
    if not isinstance(x, Value):
        return jnp.transpose(x, order)
    layout = x.layout.moved(tuple(x.shape[i] for i in order), {a: i for i, a in enumerate(order)})
    return Value(x.data.transpose(0, *(1 + axis for axis in order)), layout)


def with_constant_axes(x: Operand, shape: Shape) -> Operand:
    """A reshape that leaves the varying axes alone, and moves nothing past them."""
    if not isinstance(x, Value):
        return jnp.reshape(x, shape)
    extents = (x.data.shape[1 + axis] for axis in varying_axes(x.shape))
    new = [next(extents) if isinstance(dim, Size) else dim for dim in shape]
    return Value(x.data.reshape(len(x.data), *new), x.layout.like(shape))


def expanded(x: Operand, rank: int, axes: Sequence[int]) -> Operand:
    """Its axes become these of ``rank``, and the others have size 1."""
    sizes = dict(zip(axes, x.shape, strict=True))
    x = transposed(x, sorted(range(len(axes)), key=axes.__getitem__))
    return with_constant_axes(x, tuple(sizes.get(axis, 1) for axis in range(rank)))
