"""Checks items of different sizes, and the canvas that they are to lie on."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_rrconv._src.arguments.checks import as_array, known_values
from jax_rrconv._src.arguments.geometry import parse_int
from jax_rrconv._src.core.packed import Packed
from jax_rrconv._src.core.spec import Shape


def _ints(name: str, value: Any) -> Shape:
    return tuple(parse_int(name, entry) for entry in (value if np.iterable(value) else [value]))


def _per_axis(name: str, value: Any, rank: int, least: int) -> Shape:
    ints = _ints(name, value) * (1 if np.iterable(value) else rank)
    if len(ints) != rank or min(ints) < least:
        raise ValueError(
            f"{name}={value!r} must be an int of at least {least}, or one for each of the "
            f"canvas's {rank} spatial axes."
        )
    return ints


def parse_count(name: str, value: Any) -> int:
    count = parse_int(name, value)
    if count < 1:
        raise ValueError(f"{name}={count} must be at least 1.")
    return count


def parse_spatial_axes(spatial_axes: Any, shape: Shape, rank: int | None = None) -> Shape:
    """The axes that vary, of an item with this shape. There must be ``rank``, if that is given."""
    given = _ints("spatial_axes", range(rank or 0) if spatial_axes is None else spatial_axes)
    axes = tuple(axis + len(shape) * (axis < 0) for axis in given)
    if len(axes) not in ([rank] if rank else [1, 2, 3]) or axes != tuple(
        axis for axis in range(len(shape)) if axis in axes
    ):
        count = f"{rank} (as many as the canvas has after its rows)" if rank else "1 to 3"
        raise ValueError(
            f"spatial_axes={given} must be {count} of an item's axes, in increasing order; "
            f"item 0 has shape {shape}."
        )
    return axes


def as_items(items: Iterable[Any]) -> Iterator[np.ndarray]:
    """The items as arrays on the host, converted as they are drawn."""
    if isinstance(items, Mapping | str) or not np.iterable(items):
        raise TypeError(f"items must be an iterable of arrays; got a {type(items).__name__}.")
    return (_as_item(f"item {index}", item) for index, item in enumerate(items))


def _as_item(name: str, item: Any) -> np.ndarray:
    is_array = isinstance(item, np.ndarray)
    array = item if is_array else known_values(as_array(name, item, "numbers"))
    if array is None:
        raise TypeError(f"{name} is traced, but items are packed on the host, outside jit or grad.")
    if not (array.dtype == bool or jnp.issubdtype(array.dtype, jnp.number)):
        raise TypeError(f"{name} must be an array of numbers; got a {type(item).__name__}.")
    return array


@dataclasses.dataclass(frozen=True)
class ItemType:
    """What all the items share: the type and shape of the first, but for the spatial axes."""

    shape: Shape
    dtype: np.dtype
    spatial_axes: Shape

    @classmethod
    def of(cls, first: np.ndarray, spatial_axes: Any, rank: int | None = None) -> "ItemType":
        return cls(first.shape, first.dtype, parse_spatial_axes(spatial_axes, first.shape, rank))

    def shape_at(self, size: Shape) -> Shape:
        sizes = dict(zip(self.spatial_axes, size, strict=True))
        return tuple(sizes.get(axis, side) for axis, side in enumerate(self.shape))

    def size_of(self, index: int, item: np.ndarray) -> Shape:
        """The item's size along the spatial axes, once it is seen to be of this type."""
        size = tuple(side for axis, side in enumerate(item.shape) if axis in self.spatial_axes)
        if item.ndim != len(self.shape) or item.shape != self.shape_at(size):
            raise ValueError(
                f"item {index} has shape {item.shape} and item 0 has {self.shape}; they may differ "
                f"only along spatial_axes={self.spatial_axes}."
            )
        if len({jax.dtypes.canonicalize_dtype(dtype) for dtype in (item.dtype, self.dtype)}) > 1:
            raise TypeError(
                f"item {index} is {item.dtype} and item 0 is {self.dtype}; all must have one type."
            )
        if 0 in size:
            raise ValueError(f"item {index} has shape {item.shape}; no spatial axis may be empty.")
        return size


@dataclasses.dataclass(frozen=True)
class Canvas:
    """A canvas's shape, ``(rows, *spatial)``, and its rules for each spatial axis."""

    shape: Shape
    align: Shape
    gap: Shape
    multiple_of: Shape

    @classmethod
    def parse(cls, shape: Any, align: Any, gap: Any, multiple_of: Any) -> "Canvas":
        sides = () if shape is None else _ints("shape", shape)
        rank = len(sides) - 1
        if not (1 <= rank <= 3 and all(1 <= side < 2**31 for side in sides)):
            raise ValueError(
                f"shape={shape!r} must be (rows, *spatial): positive ints, with 1 to 3 spatial "
                "axes and no channels."
            )
        return cls(
            sides,
            _per_axis("align", align, rank, 1),
            _per_axis("gap", gap, rank, 0),
            _per_axis("multiple_of", multiple_of, rank, 1),
        )

    @property
    def rank(self) -> int:
        return len(self.shape) - 1

    def extent_of(self, index: int, size: Shape) -> Shape:
        """The room that an item needs, once it is seen to keep the rules."""
        if any(side % step for side, step in zip(size, self.multiple_of, strict=True)):
            raise ValueError(
                f"item {index} has size {size}, which breaks multiple_of={self.multiple_of}; pad, "
                "crop or resize it first."
            )
        extent = tuple(side + gap for side, gap in zip(size, self.gap, strict=True))
        if any(need > room for need, room in zip(extent, self.shape[1:], strict=True)):
            gap = f", with gap={self.gap} after it," if any(self.gap) else ""
            raise ValueError(
                f"item {index} has size {size}, and{gap} does not fit in a row of "
                f"shape={self.shape}."
            )
        return extent


def known_places(name: str, packed: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The slots that hold an item, with their origins and sizes."""
    if not isinstance(packed, Packed):
        raise TypeError(f"{name} must be a Packed; got a {type(packed).__name__}.")
    valid, origins, sizes = map(known_values, (packed.valid, packed.origins, packed.sizes))
    if valid is None or origins is None or sizes is None:
        raise TypeError(f"the sizes in {name} must be known on the host; call this outside jit.")
    return np.flatnonzero(valid), origins[valid], sizes[valid]
