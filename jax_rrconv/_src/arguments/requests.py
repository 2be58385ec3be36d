"""A pool of states and the requests that it serves. Values that are known are checked."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_rrconv._src.arguments.checks import as_array, as_indices, as_numbers, holds, known_values
from jax_rrconv._src.arguments.mixer import MixerOperands


def parse_pool_of_states(value: Any, mixer: MixerOperands) -> jax.Array:
    pool, x = as_numbers("pool", value), mixer.arrays["x"]
    window, channels = mixer.arrays["kernel"].shape
    if x.ndim != 2:
        raise ValueError(
            f"x has shape {x.shape}; it must be (tokens, width), with the requests end to end."
        )
    if pool.ndim != 3 or pool.shape[1] < window - 1 or pool.shape[2] != channels:
        raise ValueError(
            f"pool has shape {pool.shape}; it must be (slots, history, {channels}), with a history "
            f"of at least {window - 1} for a window of {window}."
        )
    if not (jnp.issubdtype(pool.dtype, jnp.floating) and holds(pool.dtype, x.dtype)):
        raise TypeError(f"pool is {pool.dtype}; it must be a float type that holds x, {x.dtype}.")
    return pool


def _check_length(name: str, array: Any, count: int, which: str = "one for each request") -> None:
    if array.shape != (count,):
        raise ValueError(f"{name} has shape {array.shape}; it must be ({count},), {which}.")


def _check_bounds(bounds: np.ndarray, tokens: int) -> None:
    if bounds[0] != 0 or (np.diff(bounds) < 0).any() or bounds[-1] > tokens:
        raise ValueError(
            f"cumulative_lengths must start with 0, never fall, and end within the {tokens} tokens "
            f"of x; got {bounds}."
        )


def _check_distinct(slots: np.ndarray) -> None:
    values, counts = np.unique(slots, return_counts=True)
    if (counts > 1).any():
        raise ValueError(
            f"slots gives slot {values[counts > 1][0]} to two requests that have tokens. Use -1 "
            "for filler."
        )


def parse_requests(
    pool: jax.Array,
    mixer: MixerOperands,
    slots: Any,
    cumulative_lengths: Any,
    has_state: Any,
    rejected: Any,
) -> dict[str, jax.Array]:
    tokens, window = len(mixer.arrays["x"]), len(mixer.arrays["kernel"])
    arrays = {"slots": as_indices("slots", slots)}
    count, lengths = arrays["slots"].size, np.ones(tokens, int)
    if cumulative_lengths is None:
        _check_length("slots", arrays["slots"], tokens, "since each token of x is a request")
    else:
        _check_length("slots", arrays["slots"], count)
        bounds = arrays["cumulative_lengths"] = as_indices("cumulative_lengths", cumulative_lengths)
        _check_length("cumulative_lengths", bounds, count + 1, "0 and then each request's end")
        lengths = np.zeros(count, int)
        if (known := known_values(bounds)) is not None:
            _check_bounds(known, tokens)
            lengths = np.diff(known)
    if (known := known_values(arrays["slots"])) is not None:
        _check_distinct(known[(known >= 0) & (known < len(pool)) & (lengths > 0)])
    if has_state is not None:
        flags = as_array("has_state", has_state, "bools")
        if flags.size and not (flags.dtype == bool or jnp.issubdtype(flags.dtype, jnp.integer)):
            raise TypeError(f"has_state must hold bools; got {flags.dtype}.")
        _check_length("has_state", flags, count)
        arrays["has_state"] = flags.astype(bool)
    if rejected is not None:
        arrays["rejected"], most = as_indices("rejected", rejected), pool.shape[1] - window + 1
        _check_length("rejected", arrays["rejected"], count)
        known = known_values(arrays["rejected"])
        if known is not None and ((known < 0) | (known > most)).any():
            raise ValueError(
                f"rejected must be from 0 to history - (window - 1) = {most}; got {known}. A "
                "longer history lets more be rejected."
            )
    return {role: jnp.asarray(array) for role, array in arrays.items()}
