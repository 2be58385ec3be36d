"""Finds places for items of one to three axes in the rows of a canvas.

This is the method of maximal rectangles. A row's free space is a list of the largest empty boxes,
which may overlap. The one nearest the row's origin takes the item that suits it best, until none
takes any. Libraries for this handle two axes only, and leave more of a stream's rows empty.
"""

import math
import operator
from typing import NamedTuple

import numpy as np

from jax_rrconv._src.core.spec import Shape

# What a sliver of free space costs, in units of the share of its box that an item fills.
SLIVER_COST = 2.0


class _Box(NamedTuple):
    start: Shape
    stop: Shape

    @property
    def sides(self) -> Shape:
        return tuple(map(operator.sub, self.stop, self.start))

    def meets(self, other: "_Box") -> bool:
        return all(map(operator.lt, self.start + other.start, other.stop + self.stop))

    def holds(self, other: "_Box") -> bool:
        return all(map(operator.le, self.start + other.stop, other.start + self.stop))

    def around(self, hole: "_Box") -> list["_Box"]:
        """The largest parts of this box that lie before or after the hole, along each axis."""
        parts = []
        for axis, (start, stop) in enumerate(zip(*hole, strict=True)):
            if self.start[axis] < start:
                parts.append(_Box(self.start, (*self.stop[:axis], start, *self.stop[axis + 1 :])))
            if stop < self.stop[axis]:
                parts.append(_Box((*self.start[:axis], stop, *self.start[axis + 1 :]), self.stop))
        return parts


def _take(free: list[_Box], taken: _Box, least: Shape) -> list[_Box]:
    """The free boxes with sides of ``least`` or more that remain. The nearest comes last."""
    kept: list[_Box] = []
    parts: list[_Box] = []
    for box in free:
        if box.meets(taken):
            parts += (p for p in box.around(taken) if all(map(operator.ge, p.sides, least)))
        else:
            kept.append(box)
    for part in sorted(parts, key=lambda part: -math.prod(part.sides)):
        if not any(box.holds(part) for box in kept):
            kept.append(part)
    return sorted(kept, key=lambda box: -sum(box.start))


def place(
    extents: np.ndarray, shape: Shape, align: Shape, max_items: int, sliver_cost: float
) -> np.ndarray:
    """Fills each row in turn, starting it with the first item that is left, so none waits for ever.

    Args:
        extents: ``(items, rank)``. Each item must fit in an empty row.
        shape: ``(rows, *spatial)``.
        align: For each axis, a number that divides every start.
        max_items: How many to place at most.
        sliver_cost: How hard to avoid leaving strips of free space that few items would fit in.

    Returns:
        ``(items, 1 + rank)``: each item's row and start, or -1 where it was left out.
    """
    origins = np.full((len(extents), len(shape)), -1)
    slots = -(-extents // align) * align
    needs, sides = (array.T.astype(float, order="C") for array in (extents, slots))
    volumes, narrow = sides.prod(0), np.sort(sides)[:, len(extents) // 10, None]

    def best_for(box: _Box) -> int | None:
        room = np.array(box.sides, float)[:, None]
        fits = (needs <= room).all(0)
        if not fits.any():
            return None
        rest = room - sides
        slivers = (rest * (rest < narrow) / sides).sum(0)
        worth = volumes / math.prod(box.sides) - sliver_cost * slivers
        return int(np.where(fits, worth, -np.inf).argmax())

    left, least = min(max_items, len(extents)), extents.min(0).tolist()
    for row in range(shape[0]):
        whole = _Box((0,) * len(align), shape[1:])
        free = [whole]
        while free and left:
            box = free[-1]
            index = int(origins[:, 0].argmin()) if box is whole else best_for(box)
            if index is None:
                free.pop()
                continue
            origins[index], needs[:, index], left = (row, *box.start), np.inf, left - 1
            free = _take(free, _Box(box.start, tuple((slots[index] + box.start).tolist())), least)
    return origins


def rows_needed(extents: np.ndarray, row: Shape, align: Shape, sliver_cost: float) -> int:
    count = len(extents)
    return 1 + int(place(extents, (count, *row), align, count, sliver_cost)[:, 0].max())
