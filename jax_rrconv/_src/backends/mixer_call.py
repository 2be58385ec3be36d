"""The custom calls of a token mixer and of a pool of states.

docs/formats.md describes their formats.
"""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from jax_rrconv._src.backends import native
from jax_rrconv._src.backends.custom_call import own_buffer
from jax_rrconv._src.core.mixer import PER_TOKEN, Mixer
from jax_rrconv._src.core.roles import PARAMETERS
from jax_rrconv._src.core.spec import Arrays, Shaped, forced_name
from jax_rrconv._src.core.update import PER_REQUEST, Update


def mixer_limit(op: Mixer, arrays: Mapping[str, Shaped], device: native.Device) -> tuple[str, int]:
    """Why the mixer's kernels cannot run the call, and the scratch bytes of its backward pass."""
    (*batch, length, width), kernel = arrays["x"].shape, arrays["kernel"].shape
    rows, dtype = math.prod(batch), arrays["x"].dtype.name
    if op.dilation > 1:
        return "has no dilation", 0
    if rows * length >= 2**30 or width >= 2**30:
        return "takes fewer than 2^30 tokens and channels", 0
    slices = [(first, width) for first in op.offsets if first is not None]
    sizes = (rows * length,) if device.platform == "cpu" else (slices, rows, length)
    cannot, scratch_bytes = device.kernels.offer_mixer(dtype, *kernel, *sizes)
    return cannot, scratch_bytes


def mixer_work(op: Mixer, arrays: Mapping[str, Shaped]) -> native.Work:
    (*tokens, width), (taps, channels) = arrays["x"].shape, arrays["kernel"].shape
    count, size, is_backward = math.prod(tokens), arrays["x"].dtype.itemsize, "dy" in arrays
    read = len(set(op.offsets) - {None}) + sum(role in arrays for role in PER_TOKEN[1:])
    counts = {
        "start": 1,
        "bytes": count * size * ((read + 1) * channels + is_backward * width),
        "tokens": count * -(-channels * size // 512),  # once for each warp's share of channels
        "products": count * channels * taps,
    }
    traits = {"half": size == 2, "labels": "regions" in arrays, "smooth": op.activation is not None}
    return native.Work("mixer sums" if is_backward else "mixer gather", counts, traits)


def call_mixer(op: Mixer, arrays: Arrays, platform: str, scratch_bytes: int) -> list[jax.Array]:
    batch = arrays["x"].shape[:-2]
    aligned = own_buffer if platform == "cuda" else lambda array: array

    def as_rows(role: str, array: jax.Array) -> jax.Array:
        if role in PARAMETERS:
            return array
        rest = array.shape[len(batch) :]
        is_shared = role == "regions" and math.prod(array.shape[:-1]) == 1
        return (array if is_shared else jnp.broadcast_to(array, batch + rest)).reshape(-1, *rest)

    operands = {role: as_rows(role, array) for role, array in arrays.items()}
    if "dy" in arrays:
        shapes = {f"d{role}": (operands[role].shape, arrays[role]) for role in op.values}
    else:
        y = jax.ShapeDtypeStruct(
            (*arrays["x"].shape[:-1], arrays["kernel"].shape[1]), arrays["x"].dtype
        )
        shapes = {"y": ((math.prod(batch), *y.shape[-2:]), y)}  # type: ignore[dict-item]
    types = {
        role: jax.ShapeDtypeStruct(shape, like.dtype) for role, (shape, like) in shapes.items()
    }
    if scratch_bytes:
        types["scratch"] = jax.ShapeDtypeStruct((scratch_bytes,), np.uint8)
    results = jax.ffi.ffi_call(native.MIXER_TARGET, list(types.values()))(
        *map(aligned, operands.values()),
        roles=" ".join([*operands, *types]),
        offsets=np.array([-1 if first is None else first for first in op.offsets], np.int64),
        activation=op.activation or "",
        pad_label=np.array([] if op.pad_label is None else [op.pad_label], np.int64),
        **({"family": op.forced_family} if platform == "cpu" else {}),
    )
    return [
        aligned(a).reshape(like.shape)
        for a, (_, like) in zip(results, shapes.values(), strict=False)
    ]


def update_limit(op: Update, arrays: Mapping[str, Shaped]) -> str:
    """Why only the general CUDA kernel can run the call, if that is so."""
    named = zip(PER_TOKEN, op.offsets, strict=True)
    slices = [(first, arrays[role].shape[1]) for role, first in named if role in arrays]
    x, pool = arrays["x"].dtype.name, arrays["pool"].dtype.name
    return str(native.cuda.update_limit(x, *arrays["kernel"].shape, slices, pool))


def call_update(op: Update, arrays: Arrays, platform: str) -> list[jax.Array]:
    pool, x = arrays["pool"], arrays["x"]

    def prepared(role: str) -> jax.Array:
        is_as_given = platform == "cpu" or role in PER_REQUEST
        return arrays[role] if is_as_given else own_buffer(arrays[role])

    results = [
        jax.ShapeDtypeStruct((len(x), pool.shape[-1]), x.dtype),
        jax.ShapeDtypeStruct(pool.shape, pool.dtype),
    ]
    aliases = {op.operands.index("pool"): 1}
    outputs = jax.ffi.ffi_call(native.UPDATE_TARGET, results, input_output_aliases=aliases)(
        *map(prepared, op.operands),
        roles=" ".join(op.operands),
        offsets=np.array(op.offsets, np.int64),
        activation=op.activation or "",
        family=forced_name(op.implementation),
    )
    return list(outputs if platform == "cpu" else map(own_buffer, outputs))
