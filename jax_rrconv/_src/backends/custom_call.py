"""The custom call to the native kernels. docs/formats.md describes its format."""

from collections.abc import Mapping
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jax import lax

from jax_rrconv._src.backends import native
from jax_rrconv._src.core.roles import OUTPUTS, ROLES, Axes
from jax_rrconv._src.core.spec import (
    Arrays,
    Direction,
    Op,
    Shape,
    Shaped,
    Spec,
    channels,
    forced_name,
    value_dtype,
)


def _native_shape(spec: Spec, role: str, shape: Shape) -> Shape:
    """From two batch axes to three spatial axes, and no image axis on kernels."""
    if ROLES[role] is Axes.CHANNELS:
        return shape
    batch = (shape[spec.images_first],) if ROLES[role] is Axes.KERNEL else shape[:2]
    return batch + (1,) * (3 - spec.window.rank) + shape[2:]


def _allows_tf32(spec: Spec, arrays: Mapping[str, Shaped]) -> bool:
    is_product = channels(arrays)[0] > 1
    return (
        is_product
        and value_dtype(arrays) == np.float32
        and lax.Precision.HIGHEST not in spec.precision
    )


def _attributes(direction: Direction, spec: Spec, arrays: Mapping[str, Shaped]) -> dict[str, Any]:
    window, missing = spec.window, 3 - spec.window.rank
    attributes = {
        "direction": direction,
        "strides": [1] * missing + list(window.strides),
        "dilation": [1] * missing + list(window.dilation),
        "padding": [0] * missing + [low for low, _ in window.padding],
        "pad_label": [] if spec.pad_label is None else [spec.pad_label],
        "activation": spec.activation or "",
        "family": forced_name(spec.implementation),
    }
    if _allows_tf32(spec, arrays):
        attributes["precision"] = "tf32"
    if spec.normalize is not None:
        attributes["normalize"] = spec.normalize
    if spec.maximum:
        attributes["reduction"] = "max"
    if window.modes:
        attributes["padding_mode"] = " ".join(("zeros",) * missing + window.modes)
    if spec.images_first:
        attributes["layout"] = "images_first"
    if spec.pool is not None:
        pool = spec.pool.window
        attributes |= {
            "pool": spec.pool.kind,
            "pool_input": [1] * missing + list(pool.in_shape),
            "pool_window": [1] * missing + list(pool.shape),
            "pool_strides": [1] * missing + list(pool.strides),
            "pool_padding": [0] * missing + [low for low, _ in pool.padding],
        }
    return attributes


def format_limit(direction: Direction, op: Op) -> str | None:
    """Why the custom call has no form for this combination of results, if it has none."""
    is_fused = "dkernel" in op.results or op.results == ("dz", "dbias")
    if direction == "backward" and set(OUTPUTS) & set(op.operands) and not is_fused:
        return "only the kernel gradient is fused with the activation and the pool"
    is_plain = op.spec.activation is None and "given_factors" not in op.operands
    if direction == "backward" and len(op.results) == 1 and is_plain:
        return "one gradient alone has a kernel of its own"
    return None


class Bid(NamedTuple):
    family: str
    microseconds: float
    work: native.Work


def _describe(direction: Direction, spec: Spec, arrays: Mapping[str, Shaped]) -> tuple[Any, Any]:
    types = {role: (a.dtype.name, _native_shape(spec, role, a.shape)) for role, a in arrays.items()}
    return types, _attributes(direction, spec, arrays)


def rank(
    device: native.Device, direction: Direction, spec: Spec, arrays: Mapping[str, Shaped]
) -> tuple[list[Bid], dict[str, str]]:
    """The families that can run a call with these operands and results, and why the others cannot.

    The first is the one that the handler will choose.
    """
    module, facts = device.kernels, () if device.gpu is None else (device.gpu,)
    try:
        rows = module.rank(*_describe(direction, spec, arrays), *facts)
    except ValueError as limit:
        return [], {"every family": f"has this limit: {limit}"}
    sums = direction in ("kernel_grad", "backward")
    bids = [
        Bid(name, microseconds, native.Work(module.kernel_name(name, sums), counts, traits))
        for name, cannot, microseconds, _, counts, traits in rows
        if cannot is None
    ]
    return bids, {name: cannot for name, cannot, *_ in rows if cannot}


def scratch_bytes(
    device: native.Device, direction: Direction, spec: Spec, arrays: Mapping[str, Shaped]
) -> int:
    """What the handler's choice needs. An exported program may also run on any other GPU."""
    module, described = device.kernels, _describe(direction, spec, arrays)
    if device.gpu is None:
        return int(module.rank(*described)[0][3])
    return int(
        max(module.rank(*described, device.gpu)[0][3], module.worst_scratch_bytes(*described))
    )


def own_buffer(array: jax.Array) -> jax.Array:
    """Keeps an operand or result aligned, as the CUDA kernels need.

    XLA otherwise passes a contiguous slice as a pointer into the whole array, whatever its offset.
    """
    return cast(jax.Array, lax.optimization_barrier(array))


def invoke(
    target: str, operands: Arrays, results: Mapping[str, Any], scratch_bytes: int, **attributes: Any
) -> dict[str, jax.Array]:
    """A custom call that names all its buffers. ``results`` has their shapes and types."""
    types = {role: jax.ShapeDtypeStruct(a.shape, a.dtype) for role, a in results.items()}
    if scratch_bytes:
        types["scratch"] = jax.ShapeDtypeStruct((scratch_bytes,), np.uint8)
    outputs = jax.ffi.ffi_call(target, list(types.values()))(
        *operands.values(), roles=" ".join([*operands, *types]), **attributes
    )
    return dict(zip(results, outputs, strict=False))


def call(
    direction: Direction,
    spec: Spec,
    arrays: Arrays,
    results: Mapping[str, Shaped],
    scratch_bytes: int,
) -> dict[str, jax.Array]:
    types = {
        role: jax.ShapeDtypeStruct(_native_shape(spec, role, result.shape), result.dtype)
        for role, result in results.items()
    }
    attributes = {
        name: np.array(value, np.int64) if isinstance(value, list) else value
        for name, value in _attributes(direction, spec, arrays).items()
    }
    operands = {
        r: own_buffer(a.reshape(_native_shape(spec, r, a.shape))) for r, a in arrays.items()
    }
    outputs = invoke(native.TARGET, operands, types, scratch_bytes, **attributes)
    return {role: own_buffer(a).reshape(results[role].shape) for role, a in outputs.items()}
