"""Primitives that return their operand, and keep XLA from one of its faults.

`unsplit`: XLA's partitioner, up to JAX 0.12.2 at least, gives wrong values or aborts for many
windows over a split axis. How an array will be split is not known while tracing or lowering, so we
mark the axes at risk. They are gathered if they turn out to be split, and the others stay split.
tests/transformations/test_random_meshes.py found which those are, and checks them.

`with_stored_cotangent`: see `compat.SUMS_OF_BROADCASTS_RACE`.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from jax_rrconv._src.core import compat
from jax_rrconv._src.core.window import Window

unsplit_p = Primitive("rrconv_unsplit")
stored_p = Primitive("rrconv_stored")
MARKS = unsplit_p, stored_p


def unsplit(array: jax.Array, axes: Iterable[int]) -> jax.Array:
    """The same array. Its derivatives are marked likewise."""
    axes = tuple(axis % array.ndim for axis in axes)
    return unsplit_p.bind(array, axes=axes) if axes else array


def axes_at_risk(window: Window) -> set[int]:
    """For slices and pools. With several outputs, and halos that line up, they are safe."""
    return {axis for axis, n in enumerate(window.out_shape) if n == 1 or not window.lines_up(axis)}


def convolution_axes_at_risk(window: Window, avals: Iterable[Any]) -> set[int]:
    """For XLA's own convolution.

    It may split the window itself: in a kernel gradient, where the outputs are few, or where any
    channels are split. On a mesh with several axes it then adds up each copy of a shard.
    """
    meshes = [aval.sharding.mesh for aval in avals if not aval.sharding.mesh.empty]
    has_one_axis = meshes and all(max(mesh.axis_sizes) == mesh.size for mesh in meshes)
    return axes_at_risk(window) if has_one_axis else set(range(window.rank))


def over_whole_axes(
    function: Callable[[jax.Array], jax.Array],
    array: jax.Array,
    window: Window,
    first_axis: int,
    also_at_risk: Iterable[int] = (),
) -> jax.Array:
    """``function(array)``, which slides the window along the axes from ``first_axis`` on."""
    axes = [first_axis + axis for axis in sorted(axes_at_risk(window).union(also_at_risk))]
    return unsplit(function(unsplit(array, axes)), axes)


def with_stored_cotangent(result: jax.Array) -> jax.Array:
    """The same array. Its cotangent, which our gradients sum, is no broadcast to XLA on a CPU."""
    needs_mark = compat.SUMS_OF_BROADCASTS_RACE and result.dtype != jnp.int8
    return stored_p.bind(result, is_cotangent=False) if needs_mark else result


def _batch_unsplit(_: Any, args: list[jax.Array], dims: list[Any], *, axes: tuple[int, ...]) -> Any:
    (array,), (dim,) = args, dims
    return unsplit(array, (axis + (dim is not None and axis >= dim) for axis in axes)), dim


def _lower_unsplit(ctx: Any, value: Any, *, axes: tuple[int, ...]) -> list[Any]:
    if not compat.will_be_partitioned(ctx):
        return [value]
    return compat.constrain_to_whole(value, ctx.avals_in[0].ndim, axes)


def _store(array: jax.Array, *, is_cotangent: bool) -> jax.Array:
    if not is_cotangent:
        return array
    # The barrier is gone before XLA fuses the sum. It only keeps the rounding, which changes no
    # value and cannot be fused into a sum, from moving before the broadcast.
    kind = jnp.finfo(array.dtype)
    return lax.reduce_precision(lax.optimization_barrier(array), kind.nexp, kind.nmant)


for _mark in MARKS:
    _mark.def_impl(partial(xla.apply_primitive, _mark))
    _mark.def_abstract_eval(lambda aval, **_: aval)
ad.deflinear2(unsplit_p, lambda cotangent, _, axes: [unsplit(cotangent, axes)])
ad.deflinear2(stored_p, lambda cotangent, _, **__: [stored_p.bind(cotangent, is_cotangent=True)])
batching.fancy_primitive_batchers[unsplit_p] = _batch_unsplit
batching.defvectorized(stored_p)
mlir.register_lowering(unsplit_p, _lower_unsplit)
mlir.register_lowering(stored_p, lambda _, value, **__: [value])
mlir.register_lowering(stored_p, mlir.lower_fun(_store, multiple_results=False), platform="cpu")
