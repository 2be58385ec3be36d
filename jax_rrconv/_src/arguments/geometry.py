"""Parses windows, strides and padding, in the spellings that Flax and lax accept."""

import dataclasses
import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from jax_rrconv._src.core.symbolic import is_exported_dimension
from jax_rrconv._src.core.window import Pairs, Pool, Window

IntsLike = int | Sequence[int]
PaddingLike = str | int | Sequence[int | Sequence[int]]

_POOL_PADDING_NAMES = ("SAME", "SAME_LOWER", "VALID")
_PADDING_NAMES = (*_POOL_PADDING_NAMES, "CAUSAL", "CIRCULAR", "REFLECT")
COPY_MODES = {"CIRCULAR": "wrap", "REFLECT": "reflect"}
_MAX_REACH = 2**30  # positions in a dilated window or its padding; the kernels count in 32 bits


def parse_int(name: str, value: Any) -> int:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"{name} must be known while tracing; got {value}. Make it a static argument."
        )
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer; got {value!r}.") from None


def _is_sequence(value: Any) -> bool:
    if isinstance(value, np.ndarray | jax.Array):
        return value.ndim > 0
    return isinstance(value, Sequence) and not isinstance(value, str)


def per_axis(name: str, value: Any, rank: int, kind: str = "int") -> list[Any]:
    if not _is_sequence(value):
        return [value] * rank
    if len(value) != rank:
        raise ValueError(
            f"{name}={value!r} has {len(value)} entries, but the window has {rank} spatial "
            f"{'axis' if rank == 1 else 'axes'}; pass one entry per axis, or a single {kind}."
        )
    return list(value)


def positive_ints(name: str, value: Any, rank: int) -> tuple[int, ...]:
    ints = tuple(parse_int(name, entry) for entry in per_axis(name, value, rank))
    if not all(1 <= entry < 2**63 for entry in ints):
        raise ValueError(f"{name}={value!r} must be at least 1, and below 2^63, on every axis.")
    return ints


def parse_kernel_size(kernel_size: IntsLike) -> tuple[int, ...]:
    """As in Flax, an int is a window with one axis."""
    rank = len(kernel_size) if _is_sequence(kernel_size) else 1  # type: ignore[arg-type]
    if not 1 <= rank <= 3:
        raise ValueError(f"kernel_size={kernel_size!r} must have 1 to 3 spatial axes.")
    return positive_ints("kernel_size", kernel_size, rank)


def _explicit_padding(name: str, padding: PaddingLike, rank: int) -> Pairs:
    pairs = []
    for entry in per_axis(name, padding, rank):
        pair = entry if _is_sequence(entry) else (entry, entry)
        if len(pair) != 2:
            raise ValueError(
                f"{name}={padding!r} must give each axis an int or a (low, high) pair."
            )
        pairs.append((parse_int(name, pair[0]), parse_int(name, pair[1])))
    return tuple(pairs)


def _named_padding(padding: str, window: Window) -> Pairs:
    name = padding.upper()
    if name == "CAUSAL":
        if window.rank != 1:
            raise ValueError(
                f"padding='CAUSAL' needs 1 spatial axis; the window has {window.rank}."
            )
        return ((window.extent[0] - 1, 0),)
    if name in COPY_MODES:
        if 0 in window.in_shape:
            raise ValueError(
                f"padding={padding!r} cannot pad an empty spatial shape {window.in_shape}."
            )
        return tuple(((extent - 1) // 2, extent // 2) for extent in window.extent)
    pairs = lax.padtype_to_pads(window.in_shape, window.extent, window.strides, name)
    as_size: Any = lambda amount: amount if jax.export.is_symbolic_dim(amount) else int(amount)
    return tuple((as_size(low), as_size(high)) for low, high in pairs)


def _with_padding(name: str, padding: PaddingLike, window: Window, names: Sequence[str]) -> Window:
    if isinstance(padding, str):
        if padding.upper() not in names:
            raise ValueError(
                f"{name}={padding!r} must be one of {', '.join(names)}, an int, or an int or "
                "(low, high) pair per axis."
            )
        return dataclasses.replace(window, padding=_named_padding(padding, window))
    window = dataclasses.replace(window, padding=_explicit_padding(name, padding, window.rank))
    if any(abs(side) > _MAX_REACH for pair in window.padding for side in pair):
        raise ValueError(f"{name}={padding!r} must be at most 2^30 on each side.")
    if any(size < 0 for size in window.padded_shape):
        raise ValueError(f"{name}={padding!r} crops more than the spatial shape {window.in_shape}.")
    return window


def parse_window(
    in_shape: Sequence[int],
    shape: Sequence[int],
    strides: IntsLike | None,
    padding: PaddingLike,
    kernel_dilation: IntsLike | None,
) -> Window:
    rank = len(shape)
    if any(map(is_exported_dimension, in_shape)) or any(map(jax.export.is_symbolic_dim, shape)):
        raise ValueError(
            "spatial sizes must not be symbolic, though batch sizes may be; "
            f"got {in_shape} and window {shape}."
        )
    window = Window(
        tuple(in_shape),
        tuple(shape),
        positive_ints("strides", 1 if strides is None else strides, rank),
        positive_ints("kernel_dilation", 1 if kernel_dilation is None else kernel_dilation, rank),
        ((0, 0),) * rank,
    )
    if max(window.extent) > _MAX_REACH:
        raise ValueError(
            f"kernel_dilation={kernel_dilation!r} spreads the window {window.shape} over "
            f"{window.extent} positions; it must span at most 2^30 on each axis."
        )
    return _with_padding("padding", padding, window, _PADDING_NAMES)


def parse_window_over(
    name: str,
    array_shape: tuple[int, ...],
    kernel_size: IntsLike,
    strides: IntsLike | None,
    padding: PaddingLike,
    kernel_dilation: IntsLike | None,
) -> Window:
    """A window over the last axes of the array called ``name``."""
    shape = parse_kernel_size(kernel_size)
    if len(array_shape) < len(shape):
        raise ValueError(
            f"{name} has shape {array_shape}, but kernel_size={kernel_size!r} needs at least "
            f"{len(shape)} axes."
        )
    return parse_window(array_shape[-len(shape) :], shape, strides, padding, kernel_dilation)


def parse_pool(
    in_shape: tuple[int, ...],
    pool: str,
    pool_window: IntsLike,
    pool_strides: IntsLike | None,
    pool_padding: PaddingLike,
) -> Pool:
    if not (isinstance(pool, str) and pool in ("max", "avg")):
        raise ValueError(f"pool={pool!r} must be 'max' or 'avg'.")
    rank = len(in_shape)
    shape = positive_ints("pool_window", pool_window, rank)
    if math.prod(shape) > _MAX_REACH:
        raise ValueError(f"pool_window={pool_window!r} must have at most 2^30 positions.")
    strides = shape if pool_strides is None else positive_ints("pool_strides", pool_strides, rank)
    window = Window(in_shape, shape, strides, (1,) * rank, ((0, 0),) * rank)
    window = _with_padding("pool_padding", pool_padding, window, _POOL_PADDING_NAMES)
    if 0 in window.out_shape and 0 not in in_shape:
        raise ValueError(
            f"pool_window={pool_window!r} must fit in the values that are pooled, whose spatial "
            f"shape is {window.padded_shape} with pool_padding={pool_padding!r}."
        )
    return Pool(pool, window)
