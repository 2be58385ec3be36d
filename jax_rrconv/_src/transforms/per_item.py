"""``vmap`` for items of different sizes."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_rrconv._src.transforms.rules  # noqa: F401
from jax_rrconv._src.core.packed import Packed
from jax_rrconv._src.transforms.interpreter import run
from jax_rrconv._src.transforms.meshes import with_auto_axes
from jax_rrconv._src.transforms.needs import Needs
from jax_rrconv._src.transforms.packs import Packs, isolated
from jax_rrconv._src.transforms.sizes import Size, replaced
from jax_rrconv._src.transforms.tracing import trace_function, trace_item
from jax_rrconv._src.transforms.values import Layout, Value


def _is_packed(x: Any) -> bool:
    return isinstance(x, Packed)


def _is_numpy_table(x: Any) -> bool:
    return isinstance(x, np.ndarray) and x.ndim > 0 and jnp.issubdtype(x.dtype, jnp.floating)


def _axes_of_leaves(in_axes: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    spread = lambda axis, tree: [axis] * len(jax.tree.leaves(tree, _is_packed))
    prefix = tuple(in_axes) if isinstance(in_axes, list) else in_axes
    try:
        tree: Any = jax.tree.structure((prefix, None), lambda axis: axis is None)
        parts = tree.flatten_up_to((args, kwargs))
    except ValueError:
        raise ValueError(
            f"per_item: in_axes={in_axes!r} must have an entry for each of the {len(args)} "
            "positional arguments, as in jax.vmap."
        ) from None
    axes = jax.tree.leaves((prefix, None), lambda axis: axis is None)
    return [axis for pair in zip(axes, parts, strict=True) for axis in spread(*pair)]


def _for_each_item(leaf: Any, axis: Any, count: int) -> Value:
    array = jnp.asarray(leaf)
    if type(axis) is not int or not -array.ndim <= axis < array.ndim or array.shape[axis] != count:
        raise ValueError(
            f"per_item: in_axes gives axis {axis!r} to an argument of shape {array.shape}; it must "
            f"name an axis with an entry for each of the {count} slots (max_items)."
        )
    array = jnp.moveaxis(array, axis, 0)
    return Value(array, Layout(array.shape[1:]))


def _has_rows(results: Any, rows: int) -> Any:
    def flags(x: Any) -> Any:
        is_split = _is_packed(x) and len(x.values) == rows
        unsplit = jax.tree.map(lambda _: False, x)
        return dataclasses.replace(unsplit, values=True, regions=True) if is_split else unsplit

    return jax.tree.map(flags, results, is_leaf=_is_packed)


def per_item(
    fn: Callable[..., Any], in_axes: Any = None, *, axis_name: Any = None
) -> Callable[..., Any]:
    """``vmap`` for items of different sizes: each gets what ``fn`` gives it alone, up to rounding.

    ``fn`` is written for one item, and may be any model of Flax, Equinox, Keras or plain JAX::

        packed = rr.pack(pictures, (4, 1024, 1024), max_items=32, align=32)
        losses = rr.per_item(loss, in_axes=(None, None, 0))(params, packed, targets)  # (32,)

    It sees one item of each `Packed` argument. Like ``vmap``, this does not compile by itself;
    under ``jit``, one program serves every batch of the same canvas shape. As under ``jit``, ``fn``
    must not change its arguments or branch on an array's values. Nor may it branch on a size,
    unless the packing settles the outcome, as ``multiple_of=4`` does for ``n % 4``. A size is no
    Python number: write ``jnp.sqrt(x.shape[0])``, not ``math.sqrt(len(x))``.

    Changing one item's values, even to NaN, changes no bit of another's results or input gradients.
    The gradient of a shared argument is the sum of those of the separate calls. Random arrays have
    the right distribution, but not the separate call's bits.

    Args:
        fn: A function of one item.
        in_axes: As in ``vmap``, for the arguments that are not `Packed`: None for one that all
            items share, as keyword arguments do, or an axis with an entry for each slot.
        axis_name: For ``psum``, ``pmean``, ``pmax`` and ``pmin`` over the valid items.

    Returns:
        A function whose results are `Packed` where they have varying axes. Any other has a leading
        axis of ``max_items``, with zeros for unused slots.

    Raises:
        TypeError: For an operation that cannot be done exactly, with its name and line.
        ValueError: If the model needs another ``align``, ``gap`` or ``multiple_of``, with the
            values to pass. Also for an item that is too small for the model, or longer than its
            table of positions. Under ``jit`` the sizes are not known, and such an item gets NaN
            instead, or in an integer result the value furthest from 0.
    """
    if not callable(fn):
        raise TypeError(f"per_item: fn must be a function; got {fn!r}.")

    @functools.wraps(fn, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        leaves, tree = jax.tree.flatten((args, kwargs), _is_packed)
        # A NumPy table could not be cut to an item's length.
        leaves = [jnp.asarray(x) if _is_numpy_table(x) else x for x in leaves]
        given = {i: leaf for i, leaf in enumerate(leaves) if _is_packed(leaf)}
        packs = Packs(list(given.values()))
        axes = enumerate(_axes_of_leaves(in_axes, args, kwargs))
        each = {
            i: _for_each_item(leaves[i], axis, len(packs.first.valid))
            for i, axis in axes
            if axis is not None and i not in given
        }

        def call(*arrays: jax.Array) -> Any:
            own = replaced(leaves, dict(zip([*given, *each], arrays, strict=True)))
            own_args, own_kwargs = jax.tree.unflatten(tree, own)
            return fn(*own_args, **own_kwargs)

        def tracing(sizes: Sequence[Size]) -> Any:
            others = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in each.values()]
            return trace_function(call, packs.types(sizes) + others, axis_name)

        trace = trace_item(tracing, packs.multiples)
        jaxpr, result_tree = trace.result
        packs.check(Needs.of(trace.scope, jaxpr, len(packs.first.spatial_axes)))

        def on_canvas(jaxpr: Any, arrays: Any) -> list[Any]:
            packs = Packs(arrays[0])
            items = packs.items(trace.scope, axis_name)
            operands = packs.values(items) + [isolated(items, x) for x in arrays[1]]
            return [packs.result(items, x) for x in run(items, jaxpr, operands)]

        arrays, canvas = (list(given.values()), list(each.values())), packs.first.values
        has_rows = functools.partial(_has_rows, rows=len(canvas))
        return result_tree.unflatten(with_auto_axes(on_canvas, jaxpr, arrays, canvas, has_rows))

    return mapped
