"""Folds any number of batch axes into the two that the back ends know: sets and images.

The images of a set share one kernel, bias and scale, and a kernel gradient sums over them. The sets
come first, unless the spec says ``images_first``.
"""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from jax_rrconv._src.core.roles import PER_CHANNEL
from jax_rrconv._src.core.spec import Op, Shape, Shaped


def _set_axes(op: Op, arrays: Mapping[str, Shaped]) -> tuple[bool, ...]:
    if op.kept is not None:
        return op.kept
    shared = {role: arrays[role] for role in ("kernel", *PER_CHANNEL) if role in arrays}
    return tuple(size != 1 for size in op.spec.batch_shape(shared))


def has_images_first(op: Op, arrays: Mapping[str, Shaped]) -> bool:
    """Whether putting the sets first would move data, and putting the images first would not."""
    axes = zip(_set_axes(op, arrays), op.spec.batch_shape(arrays), strict=True)
    are_sets = [is_set for is_set, size in axes if size != 1]
    return len(set(are_sets)) == 2 and are_sets == sorted(are_sets)


class BatchFold:
    def __init__(self, op: Op, arrays: Mapping[str, Shaped]) -> None:
        self._batch = op.spec.batch_shape(arrays)
        kept = _set_axes(op, arrays)
        levels = (False, True) if op.spec.images_first else (True, False)
        self._levels = [[i for i, keep in enumerate(kept) if keep is level] for level in levels]
        self._order = self._levels[0] + self._levels[1]

    def _expanded(self, shape: Shape) -> Shape:
        """An array stays shared along a level only if it is shared along all of its axes."""
        expanded = list(shape)
        for axes in self._levels:
            if any(shape[i] != 1 for i in axes):
                for i in axes:
                    expanded[i] = self._batch[i]
        return tuple(expanded)

    def shape(self, shape: Shape) -> Shape:
        expanded = self._expanded(shape)
        sizes = (math.prod(expanded[i] for i in axes) for axes in self._levels)
        return (*sizes, *shape[len(self._batch) :])

    def fold(self, array: jax.Array) -> jax.Array:
        expanded = jnp.broadcast_to(array, self._expanded(array.shape))
        ordered = jnp.moveaxis(expanded, self._order, range(len(self._order)))
        return ordered.reshape(self.shape(array.shape))

    def unfold(self, array: jax.Array, shape: Shape) -> jax.Array:
        ordered = array.reshape(*(shape[i] for i in self._order), *shape[len(self._order) :])
        return jnp.moveaxis(ordered, range(len(self._order)), self._order)
