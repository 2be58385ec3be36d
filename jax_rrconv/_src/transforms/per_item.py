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
from jax_rrconv._src.transforms.items import STAND_INS, Items
from jax_rrconv._src.transforms.moving import laid_out, may_have_gradient, stacked
from jax_rrconv._src.transforms.needs import Needs, meets_conditions
from jax_rrconv._src.transforms.sizes import Scope, Size, replaced, varying_axes
from jax_rrconv._src.transforms.tracing import trace_item
from jax_rrconv._src.transforms.values import (
    Layout,
    Operand,
    Place,
    Value,
    data_shape,
    labels,
    layout_for,
    lookup,
    masked,
    spans_grid,
)


def _is_packed(x: Any) -> bool:
    return isinstance(x, Packed)


def _is_known(x: Any) -> bool:
    return not isinstance(x, jax.core.Tracer)


def _axes_of_leaves(in_axes: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    spread = lambda axis, tree: [axis] * len(jax.tree.leaves(tree, _is_packed))
    prefix = tuple(in_axes) if isinstance(in_axes, list) else in_axes
    try:
        tree = jax.tree.structure((prefix, None), lambda axis: axis is None)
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


def _canvas(packed: Packed) -> tuple[int, ...]:
    return packed.values.shape[0], *(packed.values.shape[1 + a] for a in packed.spatial_axes)


def _item_shape(packed: Packed, sizes: Sequence[Size]) -> tuple[Any, ...]:
    return replaced(packed.values.shape[1:], dict(zip(packed.spatial_axes, sizes, strict=True)))


def _items_of(packs: Sequence[Packed], scope: Scope, suited: Any, axis_name: Any = None) -> Items:
    """The first has the canvas, which grows to a multiple of its alignment."""
    first = packs[0]
    sides = [-(-n // a) * a for p in packs for n, a in zip(_canvas(p)[1:], p.align, strict=True)]
    arrays = {
        "variables": [p.sizes[:, axis] for p in packs for axis in range(len(p.spatial_axes))],
        "origins": first.origins, "valid": first.valid, "suited": suited,
    }  # fmt: skip
    return Items(scope, (len(first.values), *sides), first.align, first.gap, arrays, axis_name)


def _on_canvas(items: Items, packed: Packed) -> Value:
    layout = layout_for(items, _item_shape(packed, items.scope.variables[: items.rank]))
    data = jnp.asarray(packed.values)
    if (extra := np.subtract(data_shape(items, layout), data.shape)).any():
        data = jnp.pad(data, [(0, n) for n in extra])
    return Value(masked(items, layout, data) if may_have_gradient(data) else data, layout)


def _from_other_canvas(packed: Packed, sizes: Sequence[Size]) -> Value:
    own = _items_of([packed], Scope(packed.multiple_of), packed.valid)
    return Value(stacked(own, _on_canvas(own, packed)).data, Layout(_item_shape(packed, sizes)))


def _check_packing(packs: Sequence[Packed], needs: Needs) -> None:
    first, rank = packs[0], len(packs[0].spatial_axes)
    align = tuple(a if a % n == 0 else n for a, n in zip(first.align, needs.align, strict=True))
    given = {"align": first.align, "gap": first.gap, "multiple_of": first.multiple_of}
    wanted = {
        "align": align,
        "gap": tuple(map(max, first.gap, needs.gap_for(align))),
        "multiple_of": needs.multiple_of,
    }
    if needs.scope.multiples[rank:] != sum((p.multiple_of for p in packs[1:]), ()):
        raise ValueError(
            "per_item: the function needs the items of the further Packed arguments to have "
            f"multiple_of={needs.scope.multiples[rank:]}."
        )
    if wanted != given:
        show = lambda options: ", ".join(
            f"{name}={value[0] if len(set(value)) == 1 else value}"
            for name, value in options.items() if wanted[name] != given[name]
        )  # fmt: skip
        raise ValueError(
            f"per_item: the items are packed with {show(given)}, which this function cannot work "
            f"with. Pack them with {show(wanted)}."
        )


def _are_placed_alike(first: Packed, other: Packed) -> Any:
    """For each item."""
    pairs = (first.sizes, other.sizes), (first.origins, other.origins)
    is_alike = (pairs[0][0] == pairs[0][1]).all(1) & (pairs[1][0] == pairs[1][1]).all(1)
    if _is_known(is_alike) and not is_alike.all():
        raise ValueError(
            "per_item: two Packed arguments have canvases of one shape, but their items differ in "
            "size or place. Make the second with pack(items, like=first)."
        )
    return is_alike


def _finished(items: Items, x: Value) -> jax.Array:
    """With zeros outside the items, and NaN for those that the function cannot take."""
    data, suited = x.data, items.arrays["suited"]
    if jnp.issubdtype(x.dtype, jax.dtypes.extended):
        return data
    if not _is_known(suited):
        suits = lookup(items, x.layout, suited)
        if jnp.issubdtype(x.dtype, jnp.inexact):  # a product, so that the gradient is NaN too
            data = data * jnp.where(suits, 1, jnp.nan).astype(x.dtype)
        elif x.dtype != bool:
            limits = jnp.iinfo(x.dtype)
            data = jnp.where(suits, data, np.asarray(limits.min or limits.max, x.dtype))
    return masked(items, x.layout, data)


def _as_result(items: Items, first: Packed, x: Operand) -> Any:
    axes = varying_axes(x.shape)
    if not axes:
        return _finished(items, stacked(items, x))
    sizes = [x.shape[axis] for axis in axes]
    places = (Place(axes, tuple((size,) for size in sizes)),) if spans_grid(items, sizes) else ()
    x = laid_out(items, x, Layout(x.shape, places))
    values = _finished(items, x)
    if sizes == items.scope.variables[: items.rank] and places:
        crop = replaced(
            [slice(None)] * values.ndim,
            {1 + a: slice(n) for a, n in zip(axes, _canvas(first)[1:], strict=True)},
        )
        return dataclasses.replace(first, values=values[crop], spatial_axes=axes)
    by_item = lambda columns: jnp.stack(columns, 1) * jnp.asarray(items.valid)[:, None]
    index = np.arange(items.count, dtype=np.int32)
    origins = [items.row, *map(items.start, sizes)] if places else [index, *[0 * index] * len(axes)]
    is_scaled = lambda size: places and len(size.axes) == 1
    regions = labels(items, x.layout)
    return Packed(
        values, regions.reshape(len(values), *(values.shape[1 + axis] for axis in axes)),
        by_item(list(map(items.size, sizes))), items.valid, by_item(origins), axes,
        tuple(int(n.slope * items.align[n.axes[0]]) if is_scaled(n) else 1 for n in sizes),
        (0,) * len(axes), tuple(int(np.gcd.reduce(items.scope.samples(n))) or 1 for n in sizes),
    )  # fmt: skip


def _trace_with_axis(function: Callable[..., Any], types: list[Any], axis_name: Any) -> Any:
    """A second trace, with another stand-in, shows any use of the count that we would miss."""
    if axis_name is None:
        return jax.make_jaxpr(function)(*types)
    jaxprs = [jax.make_jaxpr(function, axis_env=[(axis_name, n)])(*types) for n in STAND_INS]
    first, second = (
        str(j).replace(str(n), "count") for j, n in zip(jaxprs, STAND_INS, strict=True)
    )
    constants = zip(
        *([c for c in j.consts if isinstance(c, np.ndarray)] for j in jaxprs), strict=False
    )
    if first != second or not all(np.array_equal(*pair, equal_nan=True) for pair in constants):
        raise TypeError(
            f"per_item: the number of items along {axis_name!r} is not known while tracing, so "
            "Python cannot compute with it. Apply jnp.asarray to it first."
        )
    return jaxprs[0]


def per_item(
    fn: Callable[..., Any], in_axes: Any = None, *, axis_name: Any = None
) -> Callable[..., Any]:
    """``vmap`` for items of different sizes: each gets what ``fn`` gives it alone, up to rounding.

    ``fn`` is written for one item, and may be any model of Flax, Equinox, Keras or plain JAX::

        packed = rr.pack(pictures, (4, 1024, 1024), max_items=32, align=32)
        losses = rr.per_item(loss, in_axes=(None, None, 0))(params, packed, targets)  # (32,)

    It sees one item of each `Packed` argument. Like ``vmap``, this does not compile by itself;
    under ``jit``, one program serves every batch of the same canvas shape. As under ``jit``, ``fn``
    must not change its arguments or branch on an array's values. Nor may it branch on a size.

    Changing one item's values, even to NaN, changes no bit of another's results or input gradients.
    The gradient of a shared argument is the sum of those of the separate calls. Random arrays have
    the right distribution, but not the separate call's bits.

    Args:
        fn: A function of one item.
        in_axes: As in ``vmap``, for the arguments that are not `Packed`: None for one that all
            items share, as keyword arguments do, or an axis with an entry for each of ``max_items``.
        axis_name: For ``psum``, ``pmean``, ``pmax`` and ``pmin`` over the valid items.

    Returns:
        A function whose results are `Packed` where they have varying axes. Any other has a leading
        axis of ``max_items``, with zeros for unused slots.

    Raises:
        TypeError: For an operation that cannot be done exactly, with its name and line.
        ValueError: If the model needs another ``align``, ``gap`` or ``multiple_of``, with the values
            to pass. Also for an item that is too small for the model, or longer than its table of
            positions. Under ``jit`` the sizes are not known, and such an item gets NaN instead, or
            in an integer result the value furthest from 0.
    """
    if not callable(fn):
        raise TypeError(f"per_item: fn must be a function; got {fn!r}.")

    @functools.wraps(fn, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        leaves, tree = jax.tree.flatten((args, kwargs), _is_packed)
        given = {i: leaf for i, leaf in enumerate(leaves) if _is_packed(leaf)}
        if not given:
            raise TypeError("per_item: at least one argument must be Packed; make it with pack.")
        # Arguments with canvases of one shape have the same items in the same places.
        packs = {_canvas(p): p for p in reversed(given.values())}
        packs = {key: packs[key] for key in map(_canvas, given.values())}
        first, *others = packs.values()
        if len(counts := {len(p.valid) for p in given.values()}) > 1:
            raise ValueError(
                f"per_item: the Packed arguments differ in max_items: {sorted(counts)}."
            )
        axes = enumerate(_axes_of_leaves(in_axes, args, kwargs))
        each = {
            i: _for_each_item(leaves[i], axis, len(first.valid))
            for i, axis in axes if axis is not None and i not in given
        }  # fmt: skip

        def sizes_by_canvas(variables: Sequence[Size]) -> dict[Any, list[Size]]:
            remaining = iter(variables)
            return {key: [next(remaining) for _ in key[1:]] for key in packs}

        def tracing(variables: Sequence[Size]) -> Any:
            sizes, result_trees = sizes_by_canvas(variables), []
            dtype = lambda p: jax.dtypes.canonicalize_dtype(p.values.dtype)
            types = [
                jax.ShapeDtypeStruct(_item_shape(p, sizes[_canvas(p)]), dtype(p))
                for p in given.values()
            ]
            types += [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in each.values()]

            def flat(*arrays: Any) -> list[jax.Array]:
                own = replaced(leaves, dict(zip([*given, *each], arrays, strict=True)))
                own_args, own_kwargs = jax.tree.unflatten(tree, own)
                results, result_tree = jax.tree.flatten(fn(*own_args, **own_kwargs))
                result_trees.append(result_tree)
                return list(map(jnp.asarray, results))

            with jax.disable_jit(False):
                return _trace_with_axis(flat, types, axis_name), result_trees[0]

        trace = trace_item(tracing, sum((p.multiple_of for p in packs.values()), ()))
        (jaxpr, result_tree), scope = trace.result, trace.scope
        needs = Needs.of(scope, jaxpr, len(first.spatial_axes))
        _check_packing([first, *others], needs)
        variables = [p.sizes[:, i] for p in packs.values() for i in range(len(p.spatial_axes))]
        suited = first.valid
        if all(_is_known(p.sizes) for p in packs.values()):
            needs.check(np.concatenate([p.sizes for p in packs.values()], 1))
        else:
            suited = meets_conditions(scope, variables)
        for packed in given.values():
            if packed.sizes is not (like := packs[_canvas(packed)]).sizes:
                suited = suited & _are_placed_alike(like, packed)
        items, sizes = (
            _items_of([first, *others], scope, suited, axis_name),
            sizes_by_canvas(scope.variables),
        )
        operands = [
            _on_canvas(items, p)
            if _canvas(p) == _canvas(first)
            else _from_other_canvas(p, sizes[_canvas(p)])
            for p in given.values()
        ]
        operands += [
            Value(masked(items, x.layout, x.data), x.layout) if may_have_gradient(x.data) else x
            for x in each.values()
        ]
        results = run(items, jaxpr, operands)
        return jax.tree.unflatten(result_tree, [_as_result(items, first, x) for x in results])

    return mapped
