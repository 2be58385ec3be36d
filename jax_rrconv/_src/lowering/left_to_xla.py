"""What XLA may split by itself, where our partitioning rule cannot run or is not needed.

tests/transformations/test_random_meshes.py found these bounds, and checks them.
"""

from collections.abc import Iterable
from typing import Any

import jax

from jax_rrconv._src.core.roles import ROLES, Axes
from jax_rrconv._src.core.spec import Spec
from jax_rrconv._src.core.unsplit import axes_at_risk, unsplit
from jax_rrconv._src.core.window import Window


def _has_idle_axes(avals: Iterable[Any]) -> bool:
    """Whether an array that is split may also be repeated over some devices."""
    meshes = [aval.sharding.mesh for aval in avals if not aval.sharding.mesh.empty]
    return not meshes or any(max(mesh.axis_sizes) < mesh.size for mesh in meshes)


def convolution_axes_at_risk(window: Window, sums_pixels: bool, avals: Iterable[Any]) -> set[int]:
    """For XLA's own convolution.

    Where it splits a sum over positions, it counts each copy of a shard. A kernel gradient is such
    a sum. So is a window, which it splits if the outputs are too few to go round.
    """
    axes = enumerate(zip(window.shape, window.strides, window.out_shape, strict=True))
    sums = {axis for axis, (taps, step, n) in axes if sums_pixels or step > 1 or taps >= n}
    return axes_at_risk(window) | (sums if _has_idle_axes(avals) else set())


def keep_whole(spec: Spec, role: str, array: jax.Array, axes: set[int]) -> jax.Array:
    """Marks these spatial axes, if the role has any."""
    if ROLES[role] in (Axes.KERNEL, Axes.CHANNELS):
        return array
    return unsplit(array, (array.ndim - spec.role_rank(role) + axis for axis in sorted(axes)))
