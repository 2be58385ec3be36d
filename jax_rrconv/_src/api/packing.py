"""Labels for packed sequences, from the other ways to describe them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_rrconv._src.arguments.checks import ArrayInput, as_array_of, names_errors
from jax_rrconv._src.arguments.explicit_meshes import like_batch_of
from jax_rrconv._src.arguments.geometry import parse_int


def _as_rows(name: str, value: Any) -> jax.Array | np.ndarray:
    """Integers along a last axis. Values that are known come back on the host, to be checked."""
    rows = as_array_of(name, value, "integers", jnp.integer, or_empty=True)
    if rows.ndim == 0:
        raise ValueError(f"{name} is a scalar; it needs a last axis that runs along a sequence.")
    if isinstance(rows, np.ndarray):
        return rows.astype(np.int64)
    is_known = not isinstance(rows, jax.core.Tracer) and len(rows.devices()) == 1
    return np.asarray(rows, np.int64) if is_known else rows.astype(int)


@jax.jit(static_argnums=(1, 2))
def _search(bounds: jax.Array, size: int, pad_label: int) -> jax.Array:
    # Unrolled, the search is one kernel and not one for each halving.
    search = lambda row: jnp.searchsorted(row, jnp.arange(size), "right", method="scan_unrolled")
    labels = jnp.vectorize(search, signature="(bounds)->(size)")(bounds) - 1
    is_inside = (labels >= 0) & (labels < bounds.shape[-1] - 1)
    return jnp.where(is_inside, labels, pad_label).astype(jnp.int32)


def _regions_from_bounds(
    name: str, bounds: jax.Array | np.ndarray, size: int, pad_label: int
) -> jax.Array:
    """Document ``i`` is ``[bounds[i], bounds[i + 1])``."""
    size, pad_label = parse_int("size", size), parse_int("pad_label", pad_label)
    documents = bounds.shape[-1] - 1
    if not 0 <= size < 2**31:
        raise ValueError(f"size={size} must be a number of tokens, from 0 to 2**31 - 1.")
    if 0 <= pad_label < documents or not -(2**31) <= pad_label < 2**31:
        raise ValueError(
            f"pad_label={pad_label} must be an int32 that is not a document's label, which run "
            f"from 0 to {documents - 1}."
        )
    if isinstance(bounds, np.ndarray):
        if (np.diff(bounds) < 0).any():
            raise ValueError(f"{name} gives a document the length {np.diff(bounds).min()}.")
        if (bounds > size).any():
            raise ValueError(f"{name} covers {bounds.max()} tokens, more than size={size}.")
    return _search(bounds, size, pad_label)


@names_errors
@like_batch_of("lengths")
def regions_from_lengths(lengths: ArrayInput, size: int, *, pad_label: int = -1) -> jax.Array:
    """Labels for documents that lie end to end: lengths 2, 1 and size 5 give 0, 0, 1, -1, -1.

    Args:
        lengths: ``(*batch, documents)``. Zeros fill rows that have fewer documents. Traced lengths
            are not checked, and what runs past ``size`` is cut off.
        size: The number of tokens in a row.
        pad_label: The label of the tokens after the last document.

    Returns:
        int32, ``(*batch, size)``.
    """
    rows = _as_rows("lengths", lengths)
    xp = np if isinstance(rows, np.ndarray) else jnp
    bounds = xp.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(1, 0)]).cumsum(-1)
    return _regions_from_bounds("lengths", bounds, size, pad_label)


@names_errors
@like_batch_of("cumulative_lengths")
def regions_from_cumulative_lengths(
    cumulative_lengths: ArrayInput, size: int, *, pad_label: int = -1
) -> jax.Array:
    """Labels from FlashAttention's ``cu_seqlens``: 0, 2, 3 and size 5 give 0, 0, 1, -1, -1.

    Args:
        cumulative_lengths: ``(*batch, documents + 1)``: 0, then the end of each document. Repeat
            the last end to fill rows that have fewer documents. Traced values are not checked.
        size: The number of tokens in a row.
        pad_label: The label of the tokens after the last document.

    Returns:
        int32, ``(*batch, size)``.
    """
    bounds = _as_rows("cumulative_lengths", cumulative_lengths)
    if bounds.shape[-1] == 0 or (isinstance(bounds, np.ndarray) and bounds[..., 0].any()):
        raise ValueError(f"cumulative_lengths must start with 0; got {bounds[..., :1].ravel()}.")
    return _regions_from_bounds("cumulative_lengths", bounds, size, pad_label)


@names_errors
@like_batch_of("positions")
def regions_from_positions(positions: ArrayInput) -> jax.Array:
    """Labels from each token's position in its document: 0, 1, 2, 0, 1 gives 0, 0, 0, 1, 1.

    Args:
        positions: ``(*batch, size)``. A negative position is padding, and gets the label -1. Among
            the others, a document starts wherever the position does not increase, as at every 0.

    Returns:
        int32, ``(*batch, size)``.
    """
    rows = _as_rows("positions", positions)
    xp = np if isinstance(rows, np.ndarray) else jnp
    is_token, index = rows >= 0, xp.broadcast_to(xp.arange(rows.shape[-1]), rows.shape)
    # For each place, the last token before it, or -1.
    before = xp.where(xp.roll(is_token, 1, -1), index - 1, -1)
    before = np.maximum.accumulate(before, -1) if xp is np else lax.cummax(before, rows.ndim - 1)
    starts = is_token & ((before < 0) | (rows <= xp.take_along_axis(rows, before, -1)))
    return jnp.where(is_token, jnp.cumsum(starts, -1, jnp.int32) - 1, -1)
