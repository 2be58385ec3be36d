"""Finds places for boxes."""

import math

import numpy as np


def place(extents: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Origins, with a row of -1 for what does not fit."""
    rows, *room = shape
    origins = np.full((len(extents), len(shape)), -1)
    free = [(row, (0,) * len(room), tuple(room)) for row in range(rows)]
    for index in np.argsort(-extents.prod(1), kind="stable"):
        extent = extents[index].tolist()
        fits = [box for box in free if all(e <= r for e, r in zip(extent, box[2], strict=True))]
        if fits:
            row, start, size = box = min(fits, key=lambda box: math.prod(box[2]))
            free.remove(box)
            origins[index] = row, *start
            for a, e in enumerate(extent):
                after = (*start[:a], start[a] + e, *start[a + 1 :])
                free.append((row, after, (*extent[:a], size[a] - e, *size[a + 1 :])))
    return origins
