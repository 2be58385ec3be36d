"""A pool of states and the requests that it serves. Values that are known are checked."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_rrconv._src.arguments.checks import (
    as_array_of,
    as_indices,
    as_numbers,
    check_shape,
    holds,
    known_values,
)
from jax_rrconv._src.arguments.geometry import positive_ints
from jax_rrconv._src.arguments.mixer import MixerOperands
from jax_rrconv._src.core.update import REQUESTS


def parse_pool_of_states(value: Any, mixer: MixerOperands, dilation: int) -> jax.Array:
    pool, x = as_numbers("pool", value), mixer.arrays["x"]
    window, channels = mixer.arrays["kernel"].shape
    reach = (window - 1) * dilation
    if x.ndim != 2:
        raise ValueError(
            f"x has shape {x.shape}; it must be (tokens, width), with the requests end to end."
        )
    if pool.ndim != 3 or pool.shape[1] < reach or pool.shape[2] != channels:
        raise ValueError(
            f"pool has shape {pool.shape}; it must be (slots, history, {channels}), with a history "
            f"of at least {reach} for a window of {window} and kernel_dilation={dilation}."
        )
    if not (jnp.issubdtype(pool.dtype, jnp.floating) and holds(pool.dtype, x.dtype)):
        raise TypeError(f"pool is {pool.dtype}; it must be a float type that holds x, {x.dtype}.")
    return pool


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


def _check_parents(parents: np.ndarray, bounds: np.ndarray | None) -> None:
    """Tokens after the last request may have any. Unknown bounds still allow no later token."""
    token = np.arange(len(parents) if bounds is None else bounds[-1])
    first = 0 if bounds is None else np.repeat(bounds[:-1], np.diff(bounds))
    own = parents[: len(token)]
    if (is_wrong := (own != -1) & ((own < first) | (own >= token))).any():
        raise ValueError(
            f"parents[{is_wrong.argmax()}] is {own[is_wrong][0]}; it must be -1, or the index in x "
            "of an earlier token of the same request."
        )


def parse_requests(
    pool: Any, tokens: int, reach: int, given: Mapping[str, Any]
) -> dict[str, jax.Array | np.ndarray]:
    """``given`` has any of the `REQUESTS`. ``reach`` is how many tokens back a window reads."""
    slots, cumulative_lengths, has_state, rejected, parents = map(given.get, REQUESTS)
    arrays = {"slots": as_indices("slots", slots)}
    count = arrays["slots"].size
    ends: np.ndarray | None = np.arange(tokens + 1)
    if cumulative_lengths is None:
        check_shape("slots", arrays["slots"], (tokens,), "since each token of x is a request")
    else:
        check_shape("slots", arrays["slots"], (count,), "one for each request")
        bounds = arrays["cumulative_lengths"] = as_indices("cumulative_lengths", cumulative_lengths)
        check_shape("cumulative_lengths", bounds, (count + 1,), "0 and then each request's end")
        if (ends := known_values(bounds)) is not None:
            _check_bounds(ends, tokens)
    if (known := known_values(arrays["slots"])) is not None and ends is not None:
        _check_distinct(known[(known >= 0) & (known < len(pool)) & (np.diff(ends) > 0)])
    if parents is not None:
        arrays["parents"] = as_indices("parents", parents)
        check_shape("parents", arrays["parents"], (tokens,), "one for each token of x")
        if (known := known_values(arrays["parents"])) is not None:
            _check_parents(known, ends)
    if has_state is not None:
        flags = as_array_of("has_state", has_state, "bools", bool, jnp.integer, or_empty=True)
        check_shape("has_state", flags, (count,), "one for each request")
        arrays["has_state"] = flags.astype(bool)
    if rejected is not None:
        arrays["rejected"], most = as_indices("rejected", rejected), pool.shape[1] - reach
        check_shape("rejected", arrays["rejected"], (count,), "one for each request")
        known = known_values(arrays["rejected"])
        if known is not None and ((known < 0) | (known > most)).any():
            raise ValueError(
                f"rejected must be from 0 to history - (window - 1) * kernel_dilation = {most}; "
                f"got {known}. A longer history lets more be rejected."
            )
    return arrays


def check_given_requests(given: Mapping[str, Any]) -> None:
    """For arguments whose shapes and types have been checked."""
    kernel = given["kernel"]
    window = np.shape(given["token_kernel"])[-2] if kernel is None else len(kernel)
    (dilation,) = positive_ints("kernel_dilation", given.get("kernel_dilation", 1), 1)
    parse_requests(given["pool"], len(given["x"]), (window - 1) * dilation, given)
