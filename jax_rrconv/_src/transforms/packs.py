"""From the `Packed` arguments of `per_item` to values, and from values to its results."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_rrconv._src.core.packed import Packed
from jax_rrconv._src.transforms.items import Items
from jax_rrconv._src.transforms.moving import laid_out, may_have_gradient, stacked
from jax_rrconv._src.transforms.needs import Needs, meets_conditions
from jax_rrconv._src.transforms.sizes import Scope, Shape, Size, replaced, varying_axes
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


def _is_known(array: Any) -> bool:
    return not isinstance(array, jax.core.Tracer)


def _canvas(packed: Packed) -> tuple[int, ...]:
    return len(packed.values), *(packed.values.shape[1 + axis] for axis in packed.spatial_axes)


def _item_shape(packed: Packed, sizes: Sequence[Size]) -> Shape:
    return replaced(packed.values.shape[1:], dict(zip(packed.spatial_axes, sizes, strict=True)))


def isolated(items: Items, x: Value) -> Value:
    """An argument, whose gradient must be 0 outside the items."""
    return Value(masked(items, x.layout, x.data), x.layout) if may_have_gradient(x.data) else x


class Packs:
    """The `Packed` arguments of a call.

    Those with canvases of one shape have the same items in the same places. The function runs on
    the first canvas. Another, such as one of transcripts beside clips, brings sizes of its own, and
    its items are stacked.
    """

    def __init__(self, given: Sequence[Packed]) -> None:
        if not given:
            raise TypeError("per_item: at least one argument must be Packed; make it with pack.")
        if len(counts := {len(packed.valid) for packed in given}) > 1:
            raise ValueError(f"per_item: the Packed arguments differ in max_items: {counts}.")
        self._given, self.first = given, given[0]
        self._leaders: dict[tuple[int, ...], Packed] = {}
        for packed in given:
            self._leaders.setdefault(_canvas(packed), packed)
        self.multiples = sum((packed.multiple_of for packed in self._leaders.values()), ())

    def types(self, variables: Sequence[Size]) -> list[jax.ShapeDtypeStruct]:
        """Those of one item of each."""
        remaining = iter(variables)
        sizes = {canvas: [next(remaining) for _ in canvas[1:]] for canvas in self._leaders}
        dtype = lambda packed: jax.dtypes.canonicalize_dtype(packed.values.dtype)
        shape = lambda packed: _item_shape(packed, sizes[_canvas(packed)])
        return [jax.ShapeDtypeStruct(shape(packed), dtype(packed)) for packed in self._given]

    def _variables(self) -> list[Any]:
        leaders = self._leaders.values()
        return [p.sizes[:, axis] for p in leaders for axis in range(len(p.spatial_axes))]

    def check(self, needs: Needs) -> None:
        """All that is known while tracing."""
        first, rank = self.first, len(self.first.spatial_axes)
        if needs.scope.multiples[rank:] != self.multiples[rank:]:
            raise ValueError(
                "per_item: the function needs the items on the other canvases to be packed with "
                f"multiple_of={needs.scope.multiples[rank:]}."
            )
        needs.check_packing(first.align, first.gap, first.multiple_of)
        if all(map(_is_known, variables := self._variables())):
            needs.check(np.stack(variables, 1))
        if any(_is_known(is_alike) and not is_alike.all() for is_alike in self._are_alike()):
            raise ValueError(
                "per_item: two Packed arguments have canvases of one shape, but their items differ "
                "in size or place. Make the second with pack(items, like=first)."
            )

    def _are_alike(self) -> list[Any]:
        """For each argument that should be placed like an earlier one, and each item."""
        pairs = ((packed, self._leaders[_canvas(packed)]) for packed in self._given)
        return [
            (a.sizes == b.sizes).all(1) & (a.origins == b.origins).all(1)
            for a, b in pairs
            if a is not b
        ]

    def items(self, scope: Scope, axis_name: Any = None) -> Items:
        """The canvas grows to a multiple of its alignment."""
        first, variables = self.first, self._variables()
        suited = meets_conditions(scope, variables)
        for is_alike in self._are_alike():
            suited = suited & is_alike
        pairs = (zip(canvas[1:], p.align, strict=True) for canvas, p in self._leaders.items())
        canvas = len(first.values), *(-(-n // align) * align for axes in pairs for n, align in axes)
        arrays = {"variables": variables, "origins": first.origins, "valid": first.valid}
        return Items(scope, canvas, first.align, first.gap, arrays | {"suited": suited}, axis_name)

    def values(self, items: Items) -> list[Value]:
        found = []
        for packed, item in zip(self._given, self.types(items.scope.variables), strict=True):
            if _canvas(packed) == _canvas(self.first):
                layout, data = layout_for(items, item.shape), jnp.asarray(packed.values)
                extra = np.subtract(data_shape(items, layout), data.shape)
                data = jnp.pad(data, [(0, n) for n in extra]) if extra.any() else data
                found.append(isolated(items, Value(data, layout)))
            else:
                alone = Packs([packed])
                own = alone.items(Scope(packed.multiple_of))
                found.append(Value(stacked(own, *alone.values(own)).data, Layout(item.shape)))
        return found

    def result(self, items: Items, x: Operand) -> jax.Array | Packed:
        if not (axes := varying_axes(x.shape)):
            return _finished(items, stacked(items, x))
        sizes = [x.shape[axis] for axis in axes]
        is_placed = spans_grid(items, sizes)
        x = laid_out(items, x, Layout(x.shape, (Place(axes, tuple(zip(sizes))),) * is_placed))
        values = _finished(items, x)
        if sizes == items.scope.variables[: items.rank]:
            ends = {1 + a: n for a, n in zip(axes, _canvas(self.first)[1:], strict=True)}
            values = values[tuple(map(slice, replaced(values.shape, ends)))]
            return dataclasses.replace(self.first, values=values, spatial_axes=axes)
        # What has no place on the canvas has a row for each item.
        origins = [np.arange(items.count, dtype=np.int32), *[items.size(0)] * len(axes)]
        origins = [items.row, *map(items.start, sizes)] if is_placed else origins
        table = lambda columns: jnp.where(items.valid[:, None], jnp.stack(list(columns), 1), 0)
        return Packed(
            values,
            labels(items, x.layout).reshape(len(values), *(values.shape[1 + a] for a in axes)),
            table(map(items.size, sizes)),
            items.valid,
            table(origins),
            spatial_axes=axes,
            align=tuple(items.alignment(size) if is_placed else 1 for size in sizes),
            gap=(0,) * len(axes),
            multiple_of=tuple(int(np.gcd.reduce(items.scope.samples(n))) or 1 for n in sizes),
        )


def _finished(items: Items, x: Value) -> jax.Array:
    """With zeros outside the items, and NaN for those that the function cannot take."""
    data, suited = x.data, items.arrays["suited"]
    if not _is_known(suited) and jnp.issubdtype(x.dtype, jnp.number):
        suits = lookup(items, x.layout, suited)
        if jnp.issubdtype(x.dtype, jnp.inexact):  # a product, so that the gradient is NaN too
            data = data * jnp.where(suits, 1, jnp.nan).astype(x.dtype)
        else:
            limits = jnp.iinfo(x.dtype)
            data = jnp.where(suits, data, np.asarray(limits.min or limits.max, x.dtype))
    return data if jnp.issubdtype(x.dtype, jax.dtypes.extended) else masked(items, x.layout, data)
