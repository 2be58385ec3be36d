"""What follows the sums of a convolution, in JAX operations: bias, residual and activation."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from jax_rrconv._src.core.compat import MANY_AXES_CRASH, MAXIMUM_DROPS_NAN
from jax_rrconv._src.core.spec import Arrays, Spec, accumulator


def _relu_by_selection(z: jax.Array) -> jax.Array:
    """``jax.nn.relu``, with its slope of 0 at NaN, but without a maximum."""
    return jnp.where(z > 0, z, jnp.where(jnp.isnan(z), jnp.nan, 0).astype(z.dtype))


def _relu6(z: jax.Array) -> jax.Array:
    return jnp.where(z >= 6, 6, _relu_by_selection(z))


def _gelu(z: jax.Array) -> jax.Array:
    """``jax.nn.gelu`` as the kernels have it. XLA's tanh takes more instructions than a sigmoid."""
    return z * jax.nn.sigmoid(math.sqrt(8 / math.pi) * z * (1 + 0.044715 * z * z))


ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "relu": _relu_by_selection if MAXIMUM_DROPS_NAN else jax.nn.relu,
    "relu6": _relu6,
    "sigmoid": jax.nn.sigmoid,
    "hard_swish": jax.nn.hard_swish,
    "silu": jax.nn.silu,
    "gelu": _gelu,
    "gelu_exact": partial(jax.nn.gelu, approximate=False),
}


def spread_bias(spec: Spec, bias: jax.Array) -> jax.Array:
    """Gives a bias the spatial axes that it needs to broadcast against the output."""
    return jnp.expand_dims(bias, range(-2 - spec.window.rank, -2))


def keep_pixels(kept: jax.Array, values: jax.Array) -> jax.Array:
    """Zeroes all channels of the other pixels."""
    shape = jnp.broadcast_shapes((*kept.shape, 1, 1), values.shape)
    kept, values = (
        lax.broadcast_in_dim(kept, shape, range(kept.ndim)),
        jnp.broadcast_to(values, shape),
    )
    return lax.select(kept, values, jnp.zeros_like(values))


@jax.jit(static_argnums=2)  # so that a program holds it once
def _unless_label(labels: jax.Array, y: jax.Array, label: int) -> jax.Array:
    return keep_pixels(labels != label, y)


def zero_padding(spec: Spec, arrays: Arrays, y: jax.Array) -> jax.Array:
    """Zeroes the outputs whose label is the pad label."""
    if spec.pad_label is None:
        return y
    return _unless_label(arrays["out_regions"], y, spec.pad_label)


def flatten_pixels(spec: Spec, values: jax.Array) -> jax.Array:
    """Merges the spatial axes of outputs, for a nonlinear step whose derivatives would crash.

    Merging channels instead would split a GPU fusion, and on a mesh any merging may gather.
    """
    if not (MANY_AXES_CRASH and jax.typeof(values).sharding.mesh.empty):
        return values
    pixels = math.prod(spec.window.out_shape)
    return values.reshape(*spec.batch_of("y", values), pixels, *values.shape[-2:])


def activate(spec: Spec, arrays: Arrays, z: jax.Array) -> jax.Array:
    """The activation of ``z``, in at least float32, with exact zeros under the pad label."""
    y = zero_padding(spec, arrays, z.astype(accumulator(z.dtype)))
    if spec.activation is not None:
        activated = ACTIVATIONS[spec.activation](flatten_pixels(spec, y))
        y = zero_padding(spec, arrays, activated.reshape(y.shape))
    return y.astype(z.dtype)


def epilogue(spec: Spec, arrays: Arrays, z: jax.Array) -> jax.Array:
    """Bias, residual and activation, on sums in the accumulator's type."""
    if "bias" in arrays:
        z = z + spread_bias(spec, arrays["bias"].astype(z.dtype))
    if "residual" in arrays:
        z = z + arrays["residual"].astype(z.dtype)
    return activate(spec, arrays, z)
