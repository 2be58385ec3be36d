"""The custom calls of a token mixer and of a pool of states.

docs/formats.md describes their formats.
"""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_rrconv._src.backends import native
from jax_rrconv._src.backends.custom_call import invoke, own_buffer
from jax_rrconv._src.core.mixer import PER_TOKEN, Mixer
from jax_rrconv._src.core.parts import WHOLE
from jax_rrconv._src.core.roles import PARAMETERS
from jax_rrconv._src.core.spec import Arrays, Shaped, accumulator, forced_name
from jax_rrconv._src.core.update import REQUESTS, Update

_MOST_PARTS, _MOST_DILATION = 4, 2**24  # as in core/mixer.h
_WARP_BYTES = 512  # a warp's share of a token's channels


def _format_limit(op: Mixer | Update, arrays: Mapping[str, Shaped]) -> str:
    sizes = op.parts.sizes(arrays["kernel"].shape[-1])
    if len(sizes) > _MOST_PARTS or 0 in sizes:
        return f"takes up to {_MOST_PARTS} parts, and no empty one"
    return "takes a dilation of up to 2^24" * (op.dilation > _MOST_DILATION)


def _token_head(arrays: Mapping[str, Shaped]) -> int:
    """The channels that share the taps of ``token_kernel``, or 0."""
    if "token_kernel" not in arrays:
        return 0
    return arrays["kernel"].shape[-1] // arrays["token_kernel"].shape[-1]


def _sketch(op: Mixer | Update, arrays: Mapping[str, Shaped], slices: Any) -> tuple[Any, ...]:
    """What decides whether the CUDA kernels take a call."""
    window, channels = arrays["kernel"].shape
    parts = list(zip(op.parts.sizes(channels), op.parts.heads, strict=True))
    return arrays["x"].dtype.name, window, slices, parts, _token_head(arrays)


def _options(op: Mixer | Update) -> dict[str, Any]:
    """The attributes that both calls have, some of them only if they are needed."""
    options: dict[str, Any] = {
        "offsets": np.array([-1 if first is None else first for first in op.offsets], np.int64),
        "activation": op.activation or "",
    }
    if op.parts != WHOLE:
        options["heads"] = np.array(op.parts.heads, np.int64)
        options["l2_epsilon"] = np.float64(op.parts.epsilon)
    if op.dilation > 1:
        options["dilation"] = np.array([op.dilation], np.int64)
    return options


def mixer_limit(op: Mixer, arrays: Mapping[str, Shaped], device: native.Device) -> tuple[str, int]:
    """Why the mixer's kernels cannot run the call, and the scratch bytes of its backward pass."""
    *batch, length, width = arrays["x"].shape
    rows = math.prod(batch)
    if cannot := _format_limit(op, arrays):
        return cannot, 0
    if rows * (length + op.dilation - 1) >= 2**30 or width >= 2**30:
        return "takes fewer than 2^30 tokens and channels", 0
    if device.platform == "cpu":
        sizes = arrays["x"].dtype.name, *arrays["kernel"].shape, rows * length
    else:
        slices = [(first, width) for first in op.offsets if first is not None]
        sizes = _sketch(op, arrays, slices), rows, length
    cannot, scratch_bytes = device.kernels.offer_mixer(*sizes)
    return cannot, scratch_bytes


def mixer_work(op: Mixer, arrays: Mapping[str, Shaped]) -> native.Work:
    (*tokens, width), (taps, channels) = arrays["x"].shape, arrays["kernel"].shape
    count, size, is_backward = math.prod(tokens), arrays["x"].dtype.itemsize, "dy" in arrays
    read = len(set(op.offsets) - {None}) + sum(role in arrays for role in PER_TOKEN[1:])
    counts = {
        "start": 1,
        "bytes": count * size * ((read + 1) * channels + is_backward * width),
        "tokens": count * -(-channels * size // _WARP_BYTES),
        "products": count * channels * taps,
    }
    traits = {"half": size == 2, "labels": "regions" in arrays, "smooth": op.activation is not None}
    return native.Work("mixer sums" if is_backward else "mixer gather", counts, traits)


def _pieces(op: Mixer, arrays: Arrays, platform: str) -> int:
    """For how many runs of channels a backward pass sums the gradient of ``token_kernel``.

    None crosses a head or a part, or on a GPU a warp.
    """
    channels, warp = arrays["kernel"].shape[-1], _WARP_BYTES // arrays["x"].dtype.itemsize
    sizes = _token_head(arrays), *op.parts.cuts, *op.parts.heads, warp * (platform == "cuda")
    return channels // math.gcd(*sizes)


def call_mixer(op: Mixer, arrays: Arrays, platform: str, scratch_bytes: int) -> list[jax.Array]:
    batch = arrays["x"].shape[:-2]
    aligned = own_buffer if platform == "cuda" else lambda array: array

    def as_rows(role: str, array: jax.Array) -> jax.Array:
        if role in PARAMETERS:
            return array
        rest = array.shape[len(batch) :]
        is_shared = role == "regions" and math.prod(array.shape[:-1]) == 1
        return (array if is_shared else jnp.broadcast_to(array, batch + rest)).reshape(-1, *rest)

    operands = {role: aligned(as_rows(role, array)) for role, array in arrays.items()}
    like, channels = jax.typeof(operands["x"]), arrays["kernel"].shape[-1]
    if "dy" in arrays:
        types: dict[str, Any] = {f"d{role}": operands[role] for role in op.values}
    else:
        types = dict(zip(op.parts.roles("y"), op.parts.types(like, channels), strict=True))
    if "dtoken_kernel" in types:
        shape = *operands["token_kernel"].shape[:-1], _pieces(op, arrays, platform)
        types["dtoken_kernel"] = jax.ShapeDtypeStruct(shape, accumulator(like.dtype))
    options = _options(op) | ({"family": op.forced_family} if platform == "cpu" else {})
    options["pad_label"] = np.array([] if op.pad_label is None else [op.pad_label], np.int64)
    results = invoke(native.MIXER_TARGET, operands, types, scratch_bytes, **options)

    def restored(role: str, result: jax.Array) -> jax.Array:
        if role == "dtoken_kernel":
            by_head = result.reshape(*arrays["token_kernel"].shape, -1)
            return by_head.sum(-1).astype(like.dtype)
        is_parameter = role.removeprefix("d") in PARAMETERS
        return result if is_parameter else result.reshape(batch + result.shape[1:])

    return [restored(role, aligned(result)) for role, result in results.items()]


def update_limit(op: Update, arrays: Mapping[str, Shaped], platform: str) -> str:
    """Why the fastest kernel cannot run the call, if that is so."""
    if (cannot := _format_limit(op, arrays)) or platform == "cpu":
        return cannot
    named = zip(PER_TOKEN, op.offsets, strict=True)
    slices = [(first, arrays[role].shape[1]) for role, first in named if role in arrays]
    return str(native.cuda.update_limit(_sketch(op, arrays, slices), arrays["pool"].dtype.name))


def call_update(op: Update, arrays: Arrays, platform: str) -> list[jax.Array]:
    roles = [role for role in op.operands if role != "kernel" or op.has_kernel]

    def prepared(role: str) -> jax.Array:
        is_as_given = platform == "cpu" or role in REQUESTS
        return arrays[role] if is_as_given else own_buffer(arrays[role])

    parts = op.parts.types(jax.typeof(arrays["x"]), arrays["pool"].shape[-1])
    results = [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in (*parts, arrays["pool"])]
    aliases = {roles.index("pool"): len(parts)}
    outputs = jax.ffi.ffi_call(native.UPDATE_TARGET, results, input_output_aliases=aliases)(
        *map(prepared, roles),
        roles=" ".join(roles),
        family=forced_name(op.implementation),
        **_options(op),
    )
    return list(outputs if platform == "cpu" else map(own_buffer, outputs))
