"""Lays out a window's input and output so that one call with labels serves all items.

On the canvas, an item starts at corresponding positions of both grids, so it is enough that all
items have the same padding before them. Padding after an item needs no care: its taps have another
label. SAME's padding before an item depends on its size, and there the items that need more are
first moved along inside their slots.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_rrconv._src.transforms.errors import NoRule
from jax_rrconv._src.transforms.items import Items
from jax_rrconv._src.transforms.moving import laid_out, resized_layout
from jax_rrconv._src.transforms.shifting import Span, follow, padded, scale_between, sliced
from jax_rrconv._src.transforms.sizes import Dim, Shape, replaced, varying_axes
from jax_rrconv._src.transforms.values import Layout, Operand, Value, data_shape, labels, layout_for


class Slide(NamedTuple):
    """A window along one axis."""

    taps: Dim = 1
    stride: int = 1
    dilation: int = 1
    padding: tuple[Dim, Dim] = (0, 0)
    spread: int = 1  # how far apart a transposed convolution puts its inputs

    @property
    def extent(self) -> Dim:
        return (self.taps - 1) * self.dilation + 1

    def padding_for(self, low: int, ins: int, outs: int) -> tuple[int, int]:
        """That which gives so many outputs."""
        return low, (outs - 1) * self.stride + self.extent - low - (ins - 1) * self.spread - 1

    def source(self, positions: np.ndarray, total_padding: int) -> np.ndarray:
        """The inputs whose labels these outputs take, as in `propagate_regions`."""
        first = (self.extent + self.spread - 2 - total_padding) // 2
        return (positions * self.stride + first) // self.spread


class Frame:
    """For windows along some axes of ``x``, which give an item a result of this shape.

    Attributes:
        ins, outs: The layouts of the data that the call takes and gives.
        padding: For each of the windows' axes, that of the whole data.
    """

    def __init__(
        self,
        items: Items,
        x: Operand,
        shape: Shape,
        slides: Mapping[int, Slide],
        stack: bool = False,
    ) -> None:
        self._items, self._shape = items, shape
        self._before: dict[int, Dim] = {}  # the padding that an item gets as values
        self._extra: dict[int, Dim] = {}  # the outputs that it gets before its first
        lows = {}
        for axis, slide in slides.items():
            low, found = slide.padding[0], items.scope.samples(slide.padding[0])
            lows[axis] = int(found.min() if slide.spread == 1 else found.max())
            if found.min() == found.max():
                continue
            if np.ptp(found) > slide.extent + slide.stride * slide.spread:
                raise NoRule("its padding grows with the item")
            if slide.spread == 1:
                self._before[axis] = low - lows[axis]
            else:
                self._extra[axis] = lows[axis] - low
        grown = lambda shape, by: replaced(shape, {axis: shape[axis] + by[axis] for axis in by})
        shapes = grown(x.shape, self._before), grown(shape, self._extra)
        self.ins, self.outs = map(Layout, shapes)
        for layout in (
            () if stack else (resized_layout(items, x, shapes[0]), layout_for(items, shapes[0]))
        ):
            outs = resized_layout(items, Value(None, layout), shapes[1])
            if _lines_up(layout, outs, slides):
                self.ins, self.outs = layout, outs
                break
        extents = [data_shape(items, layout)[1:] for layout in (self.ins, self.outs)]
        self.padding = [s.padding_for(lows[a], *(e[a] for e in extents)) for a, s in slides.items()]
        total = lambda axis: int(items.scope.samples(sum(slides[axis].padding))[0])
        follow(items, self.ins, self.outs, lambda axis, at: slides[axis].source(at, total(axis)))

    def regions(self) -> list[jax.Array]:
        """The labels of inputs and outputs, for data whose last axis has the channels."""
        return [
            jnp.broadcast_to(
                labels(self._items, layout)[..., 0], data_shape(self._items, layout)[:-1]
            )
            for layout in (self.ins, self.outs)
        ]

    def _data(self, x: Operand, before: dict[int, Dim], layout: Layout, fill: Any) -> jax.Array:
        x = padded(self._items, x, {axis: (n, 0, 0) for axis, n in before.items()}, fill)
        return laid_out(self._items, x, layout.like(x.shape)).data

    def enter(self, x: Operand, fill: Any = 0) -> jax.Array:
        """The data of an array on the input's grid."""
        return self._data(x, self._before, self.ins, fill)

    def beside_result(self, y: Operand) -> jax.Array:
        """The data of an array on the output's grid."""
        return self._data(y, self._extra, self.outs, 0)

    def leave(self, data: jax.Array) -> Value:
        """A result, from the call's."""
        with_sizes = lambda of: replaced(data.shape[1:], {a: of[a] for a in varying_axes(of)})
        y = Value(data, self.outs.like(with_sizes(self.outs.shape)))
        spans = {axis: Span(start) for axis, start in self._extra.items()}
        return sliced(self._items, y, replaced(y.shape, {a: self._shape[a] for a in spans}), spans)


def _lines_up(ins: Layout, outs: Layout, slides: Mapping[int, Slide]) -> bool:
    def along(axis: int) -> bool:
        slide = slides.get(axis, Slide())
        is_in_order = slide == Slide() or len(ins.factors(axis)) == 1
        scale = scale_between(ins, outs, axis) or 0
        return is_in_order and math.isclose(scale, slide.stride / slide.spread)

    axes = varying_axes(ins.shape)
    return len(ins.places) == 1 and axes == varying_axes(outs.shape) and all(map(along, axes))
