"""``jax.image.resize`` by whole factors, as repeats, slices and windows.

JAX builds it from gathers, or from a matrix as large as the two lengths multiplied.
"""

import functools
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_rrconv._src.transforms.program import Step, Substitute, trace
from jax_rrconv._src.transforms.sizes import Shape, Size, replaced, varying_axes

_METHODS = ("nearest", "linear", "cubic", "lanczos3", "lanczos5")
_MIDDLE = 11  # of an axis long enough that no method's window reaches its ends from there


@functools.lru_cache(maxsize=64)
def _find_options(jaxpr: Any, x: jax.ShapeDtypeStruct, shape: Shape) -> dict[str, Any] | None:
    """They were static arguments, so the jaxpr is all that tells them."""
    text = str(jaxpr)
    for method, antialias in itertools.product(_METHODS, (True, False)):
        options: Any = {"method": method, "antialias": antialias}
        (*_, call) = trace(functools.partial(jax.image.resize, shape=shape, **options), [x]).eqns
        if str(call.params.get("jaxpr")) == text:
            return options
    return None


def _window(up: int, down: int, options: dict[str, Any]) -> tuple[np.ndarray, tuple[int, int]]:
    """The taps and the padding along one axis, read from the weights of a short one."""
    ins, outs = (2 * _MIDDLE + 1) * down, (2 * _MIDDLE + 1) * up
    with jax.ensure_compile_time_eval():
        weights = np.asarray(jax.image.resize(np.eye(ins), (outs, ins), **options))
    line = weights[::-1, _MIDDLE] if up > 1 else weights[_MIDDLE]
    first, last = np.flatnonzero(line)[[0, -1]].tolist()
    low = (outs - 1 - _MIDDLE * up if up > 1 else _MIDDLE * down) - first
    return line[first : last + 1], (low, last - first + up - down - low)


def _interpolate(x: jax.Array, ups: list[int], downs: list[int], options: dict[str, Any]) -> Any:
    """At an item's edges, JAX divides by the sum of the weights that lie inside."""
    axes = varying_axes(x.shape)
    taps, padding = zip(*map(functools.partial(_window, options=options), ups, downs), strict=True)
    kernel = functools.reduce(np.multiply.outer, taps).astype(x.dtype)[..., None, None]
    spatial = "DHW"[-len(axes) :]

    def convolve(images: jax.Array) -> jax.Array:
        channels = images.shape[-1]
        return lax.conv_general_dilated(
            images, kernel.repeat(channels, -1), downs, padding, ups,
            dimension_numbers=(f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"),
            feature_group_count=channels, precision="highest",
        )  # fmt: skip

    x = jnp.moveaxis(x, axes, range(len(axes)))
    sizes, others = x.shape[: len(axes)], x.shape[len(axes) :]
    y = convolve(x.reshape(1, *sizes, math.prod(others)))
    y /= convolve(jnp.ones((1, *sizes, 1), x.dtype))
    return jnp.moveaxis(y.reshape(*y.shape[1:-1], *others), range(len(axes)), axes)


def resize(step: Step) -> Substitute | None:
    if step.params["name"] != "_resize" or len(step.inputs) != 1:
        return None
    (node,), shape = step.inputs, step.shape
    axes = varying_axes(node.shape)
    pairs = [(node.shape[axis], shape[axis]) for axis in axes]
    if not all(isinstance(b, Size) and a.slope and b.slope for a, b in pairs) or len(axes) > 3:
        return None
    ups, downs = ([max(int(p[i].slope / p[1 - i].slope), 1) for p in pairs] for i in (1, 0))
    is_whole = all(a * up == b * down for (a, b), up, down in zip(pairs, ups, downs, strict=True))
    if not is_whole or (max(ups, default=1) > 1) == (max(downs, default=1) > 1):
        return None
    x = jax.ShapeDtypeStruct(node.shape, node.dtype)
    if (options := _find_options(step.params["jaxpr"], x, shape)) is None:
        return None

    def substitute(x: jax.Array) -> jax.Array:
        x = jax.image.resize(x, replaced(shape, {axis: x.shape[axis] for axis in axes}), **options)
        if options["method"] != "nearest":
            return _interpolate(x, ups, downs, options)
        for axis, up, down in zip(axes, ups, downs, strict=True):
            x = jnp.repeat(lax.slice_in_dim(x, down // 2, None, down, axis), up, axis)
        return x

    return substitute, [node]
