"""Expands this library's fused operations into those that `rules.library` takes."""

import functools
from typing import Any

import jax
import numpy as np
from jax import lax

from jax_rrconv._src.core.derivatives import convolve
from jax_rrconv._src.core.operation import Operation
from jax_rrconv._src.core.primitives import bind_with_border, forward_p, input_grad_p
from jax_rrconv._src.core.spec import Op, accumulator
from jax_rrconv._src.transforms.program import Step, Substitute


def _convolve_and_pool(op: Any, arrays: Any) -> list[jax.Array]:
    z, window = convolve(op.spec.unpooled(), arrays), op.spec.pool.window
    around = lambda entries, other: (other,) * (z.ndim - 2 - window.rank) + (*entries, other, other)
    geometry = around(window.shape, 1), around(window.strides, 1), around(window.padding, (0, 0))
    if op.spec.pool.kind == "max":
        winners = forward_p.expanded(op, lax.stop_gradient(arrays))[1:] if op.results[1:] else []
        return [lax.reduce_window(z, -np.inf, lax.max, *geometry), *winners]
    sums = lax.reduce_window(z.astype(accumulator(z.dtype)), 0.0, lax.add, *geometry)
    return [(sums / window.taps).astype(z.dtype)]


def expand_operation(step: Step) -> Substitute | None:
    """`rules.library` takes single windows with zeros around them, and sums over regions."""
    primitive, op = step.origin[0].primitive, step.params["op"]
    assert isinstance(primitive, Operation)
    expand = primitive.expansion(op)
    if isinstance(op, Op):
        is_single = primitive in (forward_p, input_grad_p) and not op.spec.pool
        if op.spec.pool and primitive is forward_p:
            expand = _convolve_and_pool
        elif is_single and op.spec.window.modes:
            expand = functools.partial(bind_with_border, primitive)
        elif is_single or op.spec.maximum:
            return None
    if expand is None or step.name in ("rrconv_reduce", "rrconv_broadcast"):
        return None
    return (lambda *arrays: expand(op, dict(zip(op.operands, arrays, strict=True)))), step.inputs
