"""Where the items lie, on the canvas and on every grid that a model makes from it.

A *grid* is named by an item's sizes on it, and follows from them. An axis of ``(height + 1) // 2``
has the slope 1/2, so its canvas is half as long, and each item starts half as far along. Nothing
is carried from layer to layer, and two branches of a model that agree on a shape agree on the grid.

A single size that depends on all axes, such as ``height * width + 1``, names a *line*: a grid with
one axis, on which the items of a row follow each other.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jax_rrconv._src.transforms.sizes import Dim, Scope, Size

Grid = tuple[Size, ...]
# JAX needs an int for the size of a named axis, and the number of items is not known until the
# program runs. These stand in for it. They are unlikely constants, and exact in every float type.
STAND_INS = 239 * 32, 233 * 32
_MOST_EXTRA = 1024  # positions that an item may have on a line beyond its share of the canvas


def slot_ends(scope: Scope, axis: int, align: int, gap: int) -> np.ndarray:
    """For the samples, the positions that an item owns along an axis of the canvas."""
    return -(-(scope.samples(scope.variables[axis]) + gap) // align) * align


@functools.partial(jax.jit, static_argnums=0)
def _paint(shape: tuple[int, ...], rows: Any, starts: Any, sizes: Any) -> jax.Array:
    """The index of the box at each position, or -1. Boxes are products of intervals."""
    numbers = jnp.arange(1, len(rows) + 1, dtype=jnp.float32)
    factors: list[Any] = [(jnp.arange(shape[0])[:, None] == rows[None]) * numbers[None], [0, 1]]
    for axis, extent in enumerate(shape[1:]):
        along = jnp.arange(extent)[None] - starts[:, axis, None]
        inside = (along >= 0) & (along < sizes[:, axis, None])
        factors += [inside.astype(jnp.float32), [1, 2 + axis]]
    painted = jnp.einsum(*factors, [0, *range(2, len(shape) + 1)], precision="highest")
    return painted.astype(jnp.int32) - 1


@dataclasses.dataclass
class Items:
    """The items of a `Packed`. Arrays with an entry for each have ``count`` of them."""

    scope: Scope
    canvas: tuple[int, ...]  # its rows, then a bound on each of the scope's variables
    align: tuple[int, ...]  # one for each axis of the canvas; further variables are not on it
    gap: tuple[int, ...]
    arrays: dict[str, Any]  # variables, origins, valid, and suited: which meet the conditions
    axis_name: Any = None
    known: dict[Any, Any] = dataclasses.field(default_factory=dict)
    # For each flattened size, the sizes and constants of which it was first made.
    merged: dict[Size, tuple[Dim, ...]] = dataclasses.field(default_factory=dict)

    count = property(lambda self: len(self.arrays["valid"]))
    valid = property(lambda self: self.arrays["valid"])
    row = property(lambda self: self.arrays["origins"][:, 0])
    rows = property(lambda self: self.canvas[0])
    rank = property(lambda self: len(self.align))
    labels_per_row = count
    are_boxes = True

    def inner(self, arrays: dict[str, Any] | None = None) -> Self:
        """For use under another trace, whose values must not be remembered outside it."""
        known = dict(self.known) if arrays is None else {}
        arrays = self.arrays if arrays is None else arrays
        return dataclasses.replace(self, arrays=arrays, known=known)

    def only(self, chosen: jax.Array) -> Self:
        """As if the other slots were unused."""
        return self.inner(self.arrays | {"valid": self.valid & chosen})

    @property
    def stand_in(self) -> int | None:
        return None if self.axis_name is None else STAND_INS[0]

    def follow(self, old: Grid, new: Grid, source: Callable[[int, Any], Any]) -> None:
        """Says how a grid comes from another. The labels of boxes follow from their sizes."""

    def remember(self, key: Any, make: Callable[[], Any]) -> Any:
        if key not in self.known:
            self.known[key] = make()
        return self.known[key]

    def size(self, size: Dim) -> Any:
        """For each item. An item that does not suit the model goes through it with sizes of 1."""
        if not isinstance(size, Size):
            return np.full(self.count, size, np.int32)
        value = lambda: size.formula.evaluate(self.arrays["variables"], self.known)
        return self.remember(size, lambda: jnp.where(self.arrays["suited"], value(), 1))

    def number(self, size: Size, grids: list[Grid], dtype: Any) -> Any:
        """For each item, what a size means as a number, beside an array on these grids."""
        if not jnp.issubdtype(dtype, jnp.inexact):
            return self.size(size).astype(dtype)
        variables, wide = self.arrays["variables"], jnp.promote_types(dtype, jnp.float32)
        value = size.formula.evaluate_as(wide, variables, self.canvas[1:])
        return jnp.where(self.arrays["suited"], value, 1).astype(dtype)

    def bound(self, size: Size) -> int:
        """The most that it is for any item on this canvas."""

        def find() -> int:
            scope, steps = self.scope, np.arange(8192)
            axes = zip(self.canvas[1:], scope.multiples, strict=True)
            largest = [np.maximum(n // m - steps, 1) * m for n, m in axes]
            fits = [
                scope.samples(v) <= n for v, n in zip(scope.variables, self.canvas[1:], strict=True)
            ]
            sampled = scope.samples(size)[np.all(fits, axis=0)]
            return int(max(size.formula.evaluate(largest, {}).max(), sampled.max(initial=1)))

        return self.remember(("bound", size), find)

    def extent(self, size: Size) -> int | None:
        """The length of a grid's axis, or None if the items would not fit on it."""
        return self.remember(("extent", size), lambda: self._find_extent(size))

    def _find_extent(self, size: Size) -> int | None:
        is_line = len(size.axes) > 1
        if not 0 < size.slope < 2**31 or max(size.axes) >= self.rank:
            return None
        share = size.slope * math.prod(self.align[axis] for axis in size.axes)
        if share.denominator != 1 or (is_line and len(size.axes) != self.rank):
            return None
        cells = math.prod(
            slot_ends(self.scope, axis, self.align[axis], self.gap[axis]) // self.align[axis]
            for axis in size.axes
        )
        extra = max(int((self.scope.samples(size) - int(share) * cells).max()), 0)
        if extra > _MOST_EXTRA * is_line:
            return None
        return (
            int(size.slope * math.prod(self.canvas[1 + a] for a in size.axes)) + extra * self.count
        )

    def alignment(self, size: Size) -> int:
        """A number that divides every start along a grid's axis, and its length."""
        return int(size.slope * self.align[size.axes[0]]) if len(size.axes) == 1 else 1

    def shape(self, grid: Grid) -> tuple[int, ...]:
        return tuple(self.extent(size) or 0 for size in grid)

    def start(self, size: Size) -> Any:
        """Where each item starts along a grid's axis."""

        def find() -> Any:
            if len(size.axes) == 1:
                origins = self.arrays["origins"][:, 1 + size.axes[0]]
                return origins // size.slope.denominator * size.slope.numerator
            is_used = self.arrays["variables"][0] > 0
            is_before = np.tri(self.count, k=-1, dtype=bool) & (self.row[:, None] == self.row[None])
            return (is_before * (self.size(size) * is_used)[None]).sum(1, dtype=jnp.int32)

        return self.remember(("start", size), find)

    def labels(self, grid: Grid) -> jax.Array:
        """``(rows, *shape)``, with -1 between the items."""

        def find() -> jax.Array:
            starts, sizes = (
                jnp.stack([of(size) for size in grid], 1) for of in (self.start, self.size)
            )
            rows = jnp.where(self.valid, self.row, -1)
            return _paint((self.rows, *self.shape(grid)), rows, starts, sizes)

        return self.remember(("labels", *grid), find)

    def owners(self, labels: jax.Array) -> jax.Array:
        """The index among all items that each label stands for."""
        return labels

    def by_row(self, values: jax.Array) -> jax.Array:
        """From an entry for each item to ``(rows, labels_per_row, ...)``."""
        return jnp.broadcast_to(values, (self.rows, *values.shape))

    def by_item(self, values: jax.Array) -> jax.Array:
        """The other way. Each item's entry comes from its own row."""
        is_own = jnp.arange(self.rows)[:, None] == self.row[None]
        is_own = is_own.reshape(*is_own.shape, *[1] * (values.ndim - 2))
        own = jnp.where(is_own, values, jnp.zeros_like(values))
        return own.any(0) if values.dtype == bool else own.sum(0, dtype=values.dtype)
