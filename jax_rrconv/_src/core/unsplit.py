"""Keeps XLA from splitting an axis along which it would get a window wrong.

XLA's partitioner, up to JAX 0.12.2 at least, gives wrong values or aborts for many windows over a
split axis. How an array will be split is not known while tracing or lowering, so `unsplit` marks
the axes at risk. They are gathered if they turn out to be split, and the others stay as they are.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from jax_rrconv._src.core import compat
from jax_rrconv._src.core.window import Window

unsplit_p = Primitive("rrconv_unsplit")


def unsplit(array: jax.Array, axes: Iterable[int]) -> jax.Array:
    """The same array. Its derivatives are marked likewise."""
    axes = tuple(axis % array.ndim for axis in axes)
    return unsplit_p.bind(array, axes=axes) if axes else array


def axes_at_risk(window: Window) -> set[int]:
    """For slices and pools. With several outputs, and halos that line up, they are safe."""
    return {axis for axis, n in enumerate(window.out_shape) if n == 1 or not window.lines_up(axis)}


def over_whole_axes(
    function: Callable[[jax.Array], jax.Array], array: jax.Array, window: Window, first_axis: int
) -> jax.Array:
    """``function(array)``, which slides the window along the axes from ``first_axis`` on."""
    axes = [first_axis + axis for axis in sorted(axes_at_risk(window))]
    return unsplit(function(unsplit(array, axes)), axes)


def _batch(_: Any, args: list[jax.Array], dims: list[int | None], *, axes: tuple[int, ...]) -> Any:
    (array,), (dim,) = args, dims
    return unsplit(array, (axis + (dim is not None and axis >= dim) for axis in axes)), dim


def _lower(ctx: Any, value: Any, *, axes: tuple[int, ...]) -> list[Any]:
    if not compat.will_be_partitioned(ctx):
        return [value]
    return compat.constrain_to_whole(value, ctx.avals_in[0].ndim, axes)


unsplit_p.def_impl(partial(xla.apply_primitive, unsplit_p))
unsplit_p.def_abstract_eval(lambda aval, axes: aval)
ad.deflinear2(unsplit_p, lambda cotangent, _, axes: [unsplit(cotangent, axes)])
batching.fancy_primitive_batchers[unsplit_p] = _batch
mlir.register_lowering(unsplit_p, _lower)
