"""``boundary="center"``: each tap that is skipped reads the output's own position instead.

That adds x times the sum of the skipped weights to an ordinary call, as its residual.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from jax_rrconv._src.core.epilogue import keep_pixels
from jax_rrconv._src.core.normalize import kept_weights
from jax_rrconv._src.core.spec import Arrays, Spec, channels


def skipped_terms(spec: Spec, arrays: Arrays) -> jax.Array:
    """For values in the accumulator's type, and outputs on the grid of the inputs."""
    x, kernel, window = arrays["x"], arrays["kernel"], spec.window
    if spec.pad_label is not None:
        x = keep_pixels(arrays["regions"] != spec.pad_label, x)
    (ins, groups, outs), taps = channels(arrays), kernel.shape[:-3]

    def skipped(weights: jax.Array) -> jax.Array:
        exact = dataclasses.replace(spec, precision=(lax.Precision.HIGHEST,) * 2)
        total = weights.sum(range(-3 - window.rank, -3), keepdims=True)[..., 0, :, :]
        return total - kept_weights(exact, arrays, weights)

    # An array with each position's skipped weights, or with its skipped taps, whichever is smaller.
    if outs <= window.taps:
        weights = skipped(kernel.swapaxes(-3, -2).reshape(*taps, 1, groups, ins * outs))
        return (x[..., None] * weights.reshape(*weights.shape[:-1], ins, outs)).sum(-2)
    is_skipped = skipped(jnp.eye(window.taps, dtype=x.dtype).reshape(*taps, 1, 1, window.taps))
    by_tap = kernel.reshape(window.taps, ins, groups, outs)
    return jnp.einsum(
        "...gik,kigo->...go",
        x[..., None] * is_skipped[..., None, :],
        by_tap,
        precision=spec.precision,
    )
