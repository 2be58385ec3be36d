"""Regions of any shape, in the part of `Items`. Each region of each example is an item.

A region has its array's sizes and positions. All that differs from box to box is in the labels,
which are carried from grid to grid.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from jax_rrconv._src.api.statistics import region_reduce
from jax_rrconv._src.transforms.errors import NoRule
from jax_rrconv._src.transforms.items import Grid, Items
from jax_rrconv._src.transforms.sizes import Dim, Size


def _take(labels: jax.Array, axis: int, indices: np.ndarray) -> jax.Array:
    is_same = np.array_equal(indices, np.arange(labels.shape[axis]))
    return labels if is_same else jnp.take(labels, indices, axis, mode="clip")


@dataclasses.dataclass
class Regions(Items):
    """Its arrays also have the ``labels`` that were given."""

    # For each grid and axis, the position among those labels that each position takes its own from.
    sources: dict[Any, list[np.ndarray]] = dataclasses.field(default_factory=dict)

    are_boxes = False
    labels_per_row = property(lambda self: self.count // self.rows)

    def _key(self, grid: Grid) -> Any:
        """Sizes that agree but are written differently, as after up-sampling, share labels."""
        return tuple((self.extent(size), size.slope) for size in grid)

    def size(self, size: Dim) -> Any:
        return np.full(self.count, self.bound(size), np.int32)

    def bound(self, size: Dim) -> int:
        return int(self.scope.samples(size)[0])

    def extent(self, size: Size) -> int | None:
        return self.bound(size) if len(size.axes) == 1 and size.slope > 0 else None

    def alignment(self, size: Size) -> int:
        return 1

    def start(self, size: Size) -> Any:
        return np.zeros(self.count, np.int32)

    def only(self, chosen: jax.Array) -> NoReturn:
        raise NoRule("it takes a different course in each region")

    def _sources(self, grid: Grid) -> list[np.ndarray]:
        """A grid that nothing has led to, such as that of an array of ones, is a resized first."""
        sides = zip(self.canvas[1:], self.shape(grid), strict=True)
        return self.sources.setdefault(
            self._key(grid), [np.arange(n) * first // n for first, n in sides]
        )

    def follow(self, old: Grid, new: Grid, source: Callable[[int, Any], Any]) -> None:
        axes = enumerate(zip(self._sources(old), self.shape(new), strict=True))
        found = [known.take(source(axis, np.arange(n)), mode="clip") for axis, (known, n) in axes]
        self.sources.setdefault(self._key(new), found)

    def labels(self, grid: Grid) -> jax.Array:
        def find() -> jax.Array:
            labels = self.arrays["labels"]
            for axis, indices in enumerate(self._sources(grid), 1):
                labels = _take(labels, axis, indices)
            return labels

        return self.remember(("labels", self._key(grid)), find)

    def positions(self, grid: Grid) -> jax.Array:
        """How many each region has on a grid."""
        labels = self.labels(grid)
        ones = jnp.ones((*labels.shape, 1), jnp.float32)
        return region_reduce(ones, labels, self.labels_per_row).ravel()

    def number(self, size: Size, grids: list[Grid], dtype: Any) -> Any:
        """A multiple of the positions of a grid stands for that multiple of the region's."""
        for grid in [*grids, tuple(self.scope.variables)]:
            multiple = self.scope.apply("//", size, positions := math.prod(grid))
            if not isinstance(multiple, Size) and multiple * positions is size:
                # A region may vanish from a coarse grid. Its mean there is 0.
                return (float(multiple) * jnp.maximum(self.positions(grid), 1)).astype(dtype)
        raise NoRule(f"it uses {size} as a number, but a region has only a count of positions")

    def owners(self, labels: jax.Array) -> jax.Array:
        rows = jnp.arange(self.rows, dtype=jnp.int32).reshape(-1, *[1] * (labels.ndim - 1))
        return rows * self.labels_per_row + labels

    def by_row(self, values: jax.Array) -> jax.Array:
        return values.reshape(self.rows, self.labels_per_row, *values.shape[1:])

    def by_item(self, values: jax.Array) -> jax.Array:
        return values.reshape(self.count, *values.shape[2:])
