"""A convolution with a channel multiplier, as a depthwise one on repeated channels."""

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive

from jax_rrconv._src.core.primitives import bind
from jax_rrconv._src.core.roles import LABELS
from jax_rrconv._src.core.spec import Arrays, Op, channels
from jax_rrconv._src.core.summed_gradients import widened


def on_repeated_channels(primitive: Primitive, op: Op, arrays: Arrays) -> list[jax.Array]:
    """For the three plain primitives."""
    _, groups, outs = channels(arrays)

    def as_depthwise(array: jax.Array) -> jax.Array:
        rest = array.shape[:-2]
        return jnp.broadcast_to(array, (*rest, groups, outs)).reshape(*rest, groups * outs, 1)

    is_summed = op.results == ("dx",)
    values = widened(op.spec, arrays) if is_summed else arrays
    operands = {role: a if role in LABELS else as_depthwise(a) for role, a in values.items()}
    (result,) = bind(primitive, op.spec, operands, op.results, op.kept)
    result = result.reshape(*result.shape[:-2], groups, outs)
    return [result.sum(-1, keepdims=True).astype(arrays["dy"].dtype) if is_summed else result]
