"""Pooling over the taps that have the output's label.

With ``spec.maximum``, a forward call gives the maxima and the tap of each, its *winner*. Given
those, the tangent selects and the input gradient scatters, and they transpose into each other. All
three take a depthwise kernel, of which only the shape counts.
"""

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_rrconv._src.core.derivatives import convolve, fit_gradient
from jax_rrconv._src.core.epilogue import keep_pixels
from jax_rrconv._src.core.normalize import divisor_spec
from jax_rrconv._src.core.operation import Expansion, Operation, zero_tangent
from jax_rrconv._src.core.padding import Border
from jax_rrconv._src.core.primitives import bind, forward_p, input_grad_p, tangent_p
from jax_rrconv._src.core.slices import SHORT_WINDOW, Index, pad_axes, strided_slice
from jax_rrconv._src.core.spec import Arrays, Op, Spec, accumulator


def _with_ones(spec: Spec, arrays: Arrays) -> Arrays:
    x = arrays["x"]
    shape = (*(1 for _ in spec.batch_of("x", x)), *spec.window.shape, 1, *x.shape[-2:])
    return {**arrays, "kernel": jnp.ones(shape, x.dtype)}


def region_average(spec: Spec, arrays: Arrays) -> jax.Array:
    x = arrays["x"]
    shape = (*(1 for _ in spec.batch_of("x", x)), *spec.window.in_shape, 1, 1)
    ones = {**arrays, "x": jnp.ones(shape, accumulator(x.dtype))}
    counts = convolve(divisor_spec(spec), _with_ones(spec, ones))
    if x.dtype == counts.dtype:
        return convolve(spec, _with_ones(spec, arrays)) / jnp.maximum(counts, 1)
    # Sums could overflow a half type, so the kernel scales them before it rounds.
    factors = jnp.where(counts > 0, 1 / jnp.maximum(counts, 1), 0)
    operands = {**_with_ones(spec, arrays), "given_factors": factors}
    return bind(forward_p, spec, operands, ("y",))[0]


def region_maximum(spec: Spec, arrays: Arrays) -> jax.Array:
    spec, arrays = dataclasses.replace(spec, maximum=True), _with_ones(spec, arrays)
    if any(spec.mesh_axes):
        return _define_maximum(Op(spec, tuple(arrays), ("y",)), arrays)[0]
    return bind(forward_p, spec, arrays, ("y",))[0]


class _Taps:
    """The window's taps as slices of padded arrays."""

    def __init__(self, spec: Spec, x: jax.Array) -> None:
        self._border = Border(spec.window, spec.mesh_axes)
        self._window, self._first_axis = self._border.remaining, len(spec.batch_of("x", x))
        axes = zip(self._window.out_shape, self._window.strides, strict=True)
        self._steps = [stride if size > 1 else 1 for size, stride in axes]

    def pad(self, array: jax.Array) -> jax.Array:
        axes = zip(self._window.padding, self._steps, strict=True)
        widths = [(low, high + step - 1, 0) for (low, high), step in axes]
        return pad_axes(self._border.fill(array, self._first_axis), self._first_axis, widths)

    def shift(self, array: jax.Array, start: Index) -> jax.Array:
        # The transpose of a strided slice would be the interior padding that `pad_axes` avoids.
        sizes = self._window.out_shape
        spans, ones = tuple(np.multiply(sizes, self._steps).tolist()), (1,) * len(sizes)
        array = strided_slice(array, self._first_axis, start, spans, ones)
        for axis, pair in enumerate(zip(sizes, self._steps, strict=True), self._first_axis):
            array = array.reshape(*array.shape[:axis], *pair, *array.shape[axis + 1 :])
            array = lax.index_in_dim(array, 0, axis + 1, keepdims=False)
        return array

    def fold(self, step: Callable[[Any, Any, Index], Any], carry: Any) -> Any:
        """Calls ``step(carry, the tap's number, its start)`` for each tap."""
        window = self._window
        starts = np.indices(window.shape, np.int32).reshape(window.rank, -1).T
        taps = np.arange(window.taps, dtype=np.int32), starts
        if window.taps > SHORT_WINDOW:
            # A first step gives the carry its full type.
            body = jax.checkpoint(lambda carry, tap: (step(carry, *tap), None))
            return lax.scan(body, step(carry, 0, starts[0]), jax.tree.map(lambda a: a[1:], taps))[0]
        for tap in zip(*taps, strict=True):
            carry = step(carry, *tap)
        return carry


def _is_empty(spec: Spec) -> bool:
    return 0 in (*Border(spec.window, spec.mesh_axes).remaining.out_shape, *spec.window.in_shape)


def _find_winners(spec: Spec, arrays: Arrays) -> jax.Array:
    """-1 where no tap counts."""
    x = lax.stop_gradient(arrays["x"]).astype(accumulator(arrays["x"].dtype))
    taps, shape = _Taps(spec, x), (*(1 for _ in spec.batch_of("x", x)), *spec.window.in_shape)
    values, present = taps.pad(x), taps.pad(jnp.ones(shape, bool))
    labels = taps.pad(arrays["regions"]) if "regions" in arrays else None

    def compare(best: tuple[jax.Array, jax.Array], tap: Any, start: Index) -> Any:
        (maximum, winner), value = best, taps.shift(values, start)
        counts = taps.shift(present, start)
        if labels is not None:
            counts &= taps.shift(labels, start) == arrays["out_regions"]
        if spec.pad_label is not None:
            counts &= arrays["out_regions"] != spec.pad_label
        wins = keep_pixels(counts, (winner < 0) | (value > maximum) | jnp.isnan(value))
        return jnp.where(wins, value, maximum), jnp.where(wins, tap, winner)

    return jnp.asarray(taps.fold(compare, (jnp.zeros((), x.dtype), np.int32(-1)))[1])


def _select(spec: Spec, x: jax.Array, winners: jax.Array) -> jax.Array:
    taps = _Taps(spec, x)
    # On a CPU, XLA aborts as it compiles these selections for some shapes in bfloat16.
    values = taps.pad(x.astype(accumulator(x.dtype)))
    step = lambda y, tap, start: jnp.where(winners == tap, taps.shift(values, start), y)
    return jnp.asarray(taps.fold(step, jnp.zeros((), values.dtype)), x.dtype)


def _define_maximum(op: Op, arrays: Arrays) -> list[jax.Array]:
    if _is_empty(op.spec):
        shapes = op.result_shapes(arrays)
        return [jnp.zeros(shapes[role], op.result_dtype(role, arrays)) for role in op.results]
    winners = _find_winners(op.spec, arrays)
    y = _select(op.spec, arrays["x"], winners)
    return [y, winners.astype(op.result_dtype("winners", arrays))][: len(op.results)]


def _define_select(op: Op, arrays: Arrays) -> list[jax.Array]:
    x, shape = arrays["x"], op.result_shapes(arrays)["y"]
    if _is_empty(op.spec):
        return [jnp.zeros(shape, x.dtype)]
    return [jnp.broadcast_to(_select(op.spec, x, arrays["output_winners"]), shape)]


def _define_scatter(op: Op, arrays: Arrays) -> list[jax.Array]:
    dy, shape, forward = arrays["dy"], op.result_shapes(arrays)["dx"], Op(op.spec, (), ("y",))
    wide = jnp.broadcast_to(dy, forward.result_shapes(arrays)["y"]).astype(accumulator(dy.dtype))
    selected = lambda x: _define_select(forward, {**arrays, "x": x})[0]
    (dx,) = jax.linear_transpose(selected, jax.typeof(wide).update(shape=shape))(wide)
    return [dx.astype(dy.dtype)]


# The XLA path of those that have kernels.
POOL_DEFINITIONS: dict[Any, Expansion] = {forward_p: _define_maximum, input_grad_p: _define_scatter}


def _maximum_jvp(op: Op, arrays: Arrays, tangents: Arrays) -> tuple[Any, Any]:
    y, winners = bind(forward_p, op.spec, arrays, ("y", "winners"))
    dx = tangents.get("x", jnp.zeros_like(arrays["x"]))
    operands = {"x": dx, "kernel": arrays["kernel"], "output_winners": winners}
    (dy,) = bind(tangent_p, dataclasses.replace(op.spec, pad_label=None), operands, ("y",))
    return [y, winners][: len(op.results)], [dy, zero_tangent(winners)][: len(op.results)]


def _linear_jvp(primitive: Operation, op: Op, arrays: Arrays, tangents: Arrays) -> tuple[Any, Any]:
    role, of = op.operands[0], lambda operands: bind(primitive, op.spec, operands, op.results)
    return of(arrays), of({**arrays, role: tangents.get(role, jnp.zeros_like(arrays[role]))})


def _transpose(
    op: Op, cotangents: list[jax.Array], known: Arrays, linear: Mapping[str, Any]
) -> Arrays:
    own = op.operands[0]
    other, operand, result = (input_grad_p, "dy", "dx") if own == "x" else (tangent_p, "x", "y")
    (gradient,) = bind(other, op.spec, {operand: cotangents[0], **known}, (result,))
    return {own: fit_gradient(gradient, linear[own].shape)}


_is_maximum = lambda op: op.spec.maximum
forward_p.define(jvp=_maximum_jvp, when=_is_maximum)
tangent_p.define(_define_select, partial(_linear_jvp, tangent_p), _transpose, _is_maximum)
input_grad_p.define(None, partial(_linear_jvp, input_grad_p), _transpose, _is_maximum)
