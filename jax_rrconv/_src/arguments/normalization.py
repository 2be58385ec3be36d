"""The options ``normalize`` and ``empty_value``."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_rrconv._src.arguments.checks import as_array, check_choice, is_real, known_values, warn
from jax_rrconv._src.arguments.layout import Layout, parse_layout
from jax_rrconv._src.core.normalize import Normalization


def parse_normalization(normalize: str | None, empty_value: Any) -> Normalization | None:
    check_choice("normalize", normalize, ("count", "weight"))
    value = as_array("empty_value", empty_value, "real numbers")
    if value.shape != () or not is_real(value.dtype):
        raise TypeError(f"empty_value must be one real number; got {empty_value!r}.")
    known = known_values(value)
    if normalize is None and known != 0:
        raise ValueError(
            f"empty_value={empty_value!r} is the quotient of a window that keeps nothing, so it "
            "needs normalize='count' or 'weight'."
        )
    is_zero = known is not None and known == 0 and not np.signbit(known)
    return None if normalize is None else Normalization(normalize, None if is_zero else value)


def check_given_weights(given: Mapping[str, Any]) -> None:
    """`check_weight_sums` for the arguments of a call that has passed its other checks."""
    if given.get("normalize") == "weight":
        x, kernel = given["x"].shape, given["kernel"]
        layout = parse_layout(x, kernel.shape, given.get("dimension_numbers"))
        check_weight_sums("weight", kernel, layout)


def check_weight_sums(normalize: str | None, kernel: Any, layout: Layout) -> None:
    """Warns of weights that cancel. A traced kernel cannot be checked."""
    known = known_values(kernel) if normalize == "weight" else None
    if known is None:
        return
    dtype = jax.dtypes.canonicalize_dtype(known.dtype)
    rounding = float(jnp.finfo(dtype).eps) if jnp.issubdtype(dtype, jnp.floating) else 0
    weights, axes = known.astype(np.float64), layout.kernel[:-1]
    sizes = np.abs(weights).sum(axes)
    with np.errstate(invalid="ignore"):
        cancels = np.isfinite(sizes) & (sizes > 0) & (abs(weights.sum(axes)) <= rounding * sizes)
    if cancels.any():
        warn(
            f"normalize='weight' divides by the sum of the weights, but those of output channel "
            f"{cancels.argmax()} cancel, so the divisor is 0 or only rounding error. For a filter "
            "that sums to zero, use normalize='count' or None."
        )
