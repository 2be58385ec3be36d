"""What XLA may split by itself, where our partitioning rule cannot run or is not needed.

tests/transformations/test_random_meshes.py found these bounds, and checks them.
"""

from collections.abc import Iterable
from typing import Any

import jax

from jax_rrconv._src.core.marks import axes_at_risk, unsplit
from jax_rrconv._src.core.roles import ROLES, Axes
from jax_rrconv._src.core.spec import Spec
from jax_rrconv._src.core.window import Window


def convolution_axes_at_risk(window: Window, avals: Iterable[Any]) -> set[int]:
    """For XLA's own convolution.

    It may split the window itself: in a kernel gradient, where the outputs are few, or where any
    channels are split. On a mesh with several axes it then adds up each copy of a shard.
    """
    meshes = [aval.sharding.mesh for aval in avals if not aval.sharding.mesh.empty]
    has_one_axis = meshes and all(max(mesh.axis_sizes) == mesh.size for mesh in meshes)
    return axes_at_risk(window) if has_one_axis else set(range(window.rank))


def keep_whole(spec: Spec, role: str, array: jax.Array, axes: set[int]) -> jax.Array:
    """Marks these spatial axes, if the role has any."""
    if ROLES[role] in (Axes.KERNEL, Axes.CHANNELS):
        return array
    return unsplit(array, (array.ndim - spec.role_rank(role) + axis for axis in sorted(axes)))
