"""Transposed convolution, which is the input gradient of a convolution in the other direction.

That input gradient may have a bias and an activation on its result.
"""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jax_rrconv._src.core.derivatives import select, where_positive
from jax_rrconv._src.core.epilogue import activate, epilogue
from jax_rrconv._src.core.operation import jvp_of
from jax_rrconv._src.core.primitives import bind, forward_p, input_grad_p, kernel_grad_p
from jax_rrconv._src.core.roles import LABELS
from jax_rrconv._src.core.spec import Arrays, Op, Spec, accumulator
from jax_rrconv._src.core.window import Window


def transpose_weights(kernel: jax.Array, rank: int) -> jax.Array:
    """From a convolution's kernel to its transpose's, or back."""
    return jnp.flip(kernel, range(-3 - rank, -3)).swapaxes(-1, -3)


def mirrored(op: Op, arrays: Arrays) -> list[jax.Array]:
    """A gradient at stride 1, by way of the transposed convolution, where x and dy trade places."""
    window = op.spec.window
    window = dataclasses.replace(
        window, in_shape=window.out_shape, padding=window.transposed_padding
    )
    spec = dataclasses.replace(op.spec, window=window)
    others = {"x": "dy", "dy": "x", "regions": "out_regions", "out_regions": "regions"}
    operands = {new: arrays[old] for new, old in others.items() if old in arrays}
    if op.results == ("dx",):
        operands["kernel"] = transpose_weights(arrays["kernel"], window.rank)
        return bind(forward_p, spec, operands, ("y",))
    (gradient,) = bind(kernel_grad_p, spec, operands, op.results, op.kept)
    return [transpose_weights(gradient, window.rank)]


def _on_result(spec: Spec, arrays: Arrays) -> tuple[Spec, Arrays]:
    """What an epilogue needs to work on the grid of the result."""
    ones = (1,) * spec.window.rank
    pointwise = Window(spec.window.in_shape, ones, ones, ones, ((0, 0),) * len(ones))
    labels = {"out_regions": arrays["regions"]} if "regions" in arrays else {}
    return dataclasses.replace(spec, window=pointwise), select(arrays, "bias", "residual") | labels


def expand_transposed(op: Op, arrays: Arrays) -> list[jax.Array]:
    operands = select(arrays, "dy", "kernel", *LABELS)
    (sums,) = bind(input_grad_p, op.spec.linear(), operands, ("dx",))
    if not op.has_epilogue:
        return [sums]
    z = sums.astype(accumulator(sums.dtype))
    return [epilogue(*_on_result(op.spec, arrays), z).astype(sums.dtype)]


def transposed_conv(spec: Spec, arrays: Arrays) -> jax.Array:
    """The window of ``spec`` runs from the result's grid to that of x."""
    operands = {"dy": arrays["x"], "kernel": transpose_weights(arrays["kernel"], spec.window.rank)}
    operands |= select(arrays, "bias", "residual")
    if "regions" in arrays:
        operands |= {"regions": arrays["out_regions"], "out_regions": arrays["regions"]}
    # Where sums come back from copies in the padding or from halos, no kernel sees them whole.
    is_whole = not (spec.window.modes or any(spec.mesh_axes))
    if is_whole and "residual" not in arrays and (spec.activation or "bias" in arrays):
        return bind(input_grad_p, spec, operands, ("dx",))[0]
    return expand_transposed(Op(spec, tuple(operands), ("dx",)), operands)[0]


def _jvp(op: Op, arrays: Arrays, tangents: Arrays) -> tuple[Any, Any]:
    spec, linear = op.spec, dataclasses.replace(op, spec=op.spec.linear())
    (z,), (dz,) = jvp_of(expand_transposed, linear, arrays, tangents)
    if spec.activation == "relu":
        (y,) = bind(input_grad_p, spec, arrays, op.results)
        return [y], [where_positive(y, dz)]
    if "bias" in arrays:
        (z,) = bind(input_grad_p, linear.spec, arrays, op.results)
    if spec.activation is not None:
        z, dz = jax.jvp(partial(activate, *_on_result(spec, arrays)), (z,), (dz,))
    return [z], [dz]


input_grad_p.define(expand_transposed, _jvp, when=lambda op: op.has_epilogue)
