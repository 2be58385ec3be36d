"""The short causal convolution of a language model's block, in training and in serving."""

import jax

from jax_rrconv._src.arguments.checks import (
    Activation,
    ArrayInput,
    check_implementation,
    names_errors,
    parse_activation,
)
from jax_rrconv._src.arguments.conv import parse_conv
from jax_rrconv._src.arguments.eager import ARRAYS, compiled_when_eager
from jax_rrconv._src.arguments.geometry import IntsLike
from jax_rrconv._src.arguments.mixer import parse_mixer
from jax_rrconv._src.arguments.padding import AxisNames
from jax_rrconv._src.arguments.requests import parse_pool_of_states, parse_requests
from jax_rrconv._src.arguments.result_sharding import sharded_mixer, sharded_update
from jax_rrconv._src.core.derivatives import select
from jax_rrconv._src.core.marks import with_stored_cotangent
from jax_rrconv._src.core.mixer import PER_TOKEN, Mixer, mix
from jax_rrconv._src.core.update import Update, bind_update


@names_errors
@compiled_when_eager(*ARRAYS, *PER_TOKEN)
@sharded_mixer
def causal_conv1d(
    x: ArrayInput,
    kernel: ArrayInput,
    regions: ArrayInput | None = None,
    *,
    pad_label: int | None = None,
    kernel_dilation: IntsLike = 1,
    spatial_axis_names: AxisNames = None,
    bias: ArrayInput | None = None,
    activation: Activation = None,
    channels: slice | None = None,
    in_gate: ArrayInput | slice | None = None,
    out_gate: ArrayInput | slice | None = None,
    skip: ArrayInput | slice | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """The token mixer of Mamba, LFM2 and Canon blocks, on packed documents::

        u = x[..., channels]
        y = skip + out_gate * activation(bias + causal depthwise convolution of (in_gate * u))

    The other operands are cast to the type of ``x``, which ``y`` has too, as by `region_conv`'s
    ``dtype``. A window of up to 4 taps, or on a CPU 32, takes one pass over memory in each
    direction, with slices read in place. The arguments that are not described here are those of
    `region_conv`.

    Args:
        x: ``(*batch, length, width)``.
        kernel: ``(window, channels)`` or ``(window, 1, channels)``. Its last tap meets the current
            token.
        regions: Each token's document, ``(*batch, length)`` or ``(length,)``.
        pad_label: Tokens with it feed nothing and come out as exactly 0, skip or not.
        channels: The channels of ``x`` to convolve. None means all.
        in_gate: An array shaped like ``y``, or a slice, which means those channels of ``x``.
        out_gate: Likewise.
        skip: Likewise. It is added last.

    Returns:
        ``(*batch, length, channels)``.
    """
    operands = parse_mixer(x, kernel, bias, channels, in_gate, out_gate, skip).without_overlaps()
    arrays, count = operands.arrays, operands.arrays["kernel"].shape[-1]
    if count == 0:
        return arrays["x"][..., :0]
    # The options are checked as those of the convolution inside.
    conv = parse_conv(
        {"x": arrays["x"][..., :count], "kernel": arrays["kernel"][:, None]}, activation, 1,
        "CAUSAL", "zeros", kernel_dilation, count, None, None, implementation, spatial_axis_names,
    ).with_labels(regions, None, pad_label)  # fmt: skip
    offsets = tuple(map(operands.offsets.get, PER_TOKEN))
    return mix(Mixer.around(conv.spec, offsets), arrays | select(conv.arrays, "regions"))


@names_errors
@sharded_update
def causal_conv1d_update(
    pool: ArrayInput,
    x: ArrayInput,
    kernel: ArrayInput,
    slots: ArrayInput,
    cumulative_lengths: ArrayInput | None = None,
    *,
    has_state: ArrayInput | None = None,
    rejected: ArrayInput | None = None,
    bias: ArrayInput | None = None,
    activation: Activation = None,
    channels: slice | None = None,
    in_gate: ArrayInput | slice | None = None,
    out_gate: ArrayInput | slice | None = None,
    skip: ArrayInput | slice | None = None,
    implementation: str | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Continues `causal_conv1d` for a batch of requests: prefill, decoding and rollback.

    Each request gets what one `causal_conv1d` on all its accepted tokens gives. A request with no
    tokens changes nothing. Indices that are known are checked; traced ones are brought into range,
    and never touch other memory. The other arguments are those of `causal_conv1d`.

    Args:
        pool: ``(slots, history, channels)``: each request's latest ``in_gate * u``, oldest first,
            with ``history >= window - 1``. Donate it to ``jit``, and only the named slots are
            written, in place.
        x: ``(tokens, width)``, the requests' new tokens end to end.
        slots: Where each request lives, no two in one place. A slot outside the pool, such as -1,
            is filler: it writes no state, and its outputs are 0.
        cumulative_lengths: 0, then the end of each request in ``x``. Tokens after the last give 0.
            None means one token each.
        has_state: For each request, false to begin anew, whatever its slot holds. None is all true.
        rejected: For each request, how many of its latest tokens to drop first: at most those of
            its last step, and at most ``history - (window - 1)``.

    Returns:
        The outputs, ``(tokens, channels)``, and the pool.
    """
    check_implementation(implementation)
    mixer = parse_mixer(x, kernel, bias, channels, in_gate, out_gate, skip)
    states = parse_pool_of_states(pool, mixer)
    requests = parse_requests(states, mixer, slots, cumulative_lengths, has_state, rejected)
    slices = dict.fromkeys(mixer.offsets, mixer.arrays["x"])
    arrays = {"pool": states} | mixer.arrays | slices | requests
    offsets = tuple(mixer.offsets.get(role, 0) for role in PER_TOKEN)
    op = Update(tuple(arrays), offsets, parse_activation(activation), implementation)
    y, states = bind_update(op, arrays)
    return with_stored_cotangent(y), states
