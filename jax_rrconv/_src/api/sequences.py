"""The short causal convolution of a language model's block, in training and in serving."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_rrconv._src.arguments.checks import (
    Activation,
    ArrayInput,
    check_implementation,
    parse_activation,
)
from jax_rrconv._src.arguments.conv import parse_conv
from jax_rrconv._src.arguments.geometry import IntsLike, positive_ints
from jax_rrconv._src.arguments.mixer import parse_mixer, parse_parts
from jax_rrconv._src.arguments.padding import AxisNames
from jax_rrconv._src.arguments.public import public
from jax_rrconv._src.arguments.requests import (
    check_given_requests,
    parse_pool_of_states,
    parse_requests,
)
from jax_rrconv._src.arguments.result_sharding import mixer_spec, update_specs
from jax_rrconv._src.core.derivatives import select
from jax_rrconv._src.core.marks import with_stored_cotangent
from jax_rrconv._src.core.mixer import PER_TOKEN, Mixer, mix
from jax_rrconv._src.core.primitives import bind_by_role
from jax_rrconv._src.core.update import REQUESTS, Update, update_p


def _as_asked(split: Any, parts: list[jax.Array]) -> Any:
    return parts[0] if split is None else tuple(parts)


@public(mixer_spec, *PER_TOKEN, "token_kernel")
def causal_conv1d(
    x: ArrayInput,
    kernel: ArrayInput | None,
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
    token_kernel: ArrayInput | None = None,
    split: Sequence[int] | None = None,
    l2_norm: int | Sequence[int | None] | None = None,
    l2_epsilon: float = 1e-6,
    implementation: str | None = None,
) -> Any:
    """The token mixer of Mamba, DeltaNet, LFM2 and Canon blocks, on packed documents::

        u = x[..., channels]
        y = skip + out_gate * activation(bias + causal depthwise convolution of (in_gate * u))

    The other operands are cast to the type of ``x``, which ``y`` has too, as by `region_conv`'s
    ``dtype``. A window of up to 4 taps, or on a CPU 32, takes one pass over memory in each
    direction, with slices read in place. The arguments that are not described here are those of
    `region_conv`.

    Args:
        x: ``(*batch, length, width)``.
        kernel: ``(window, channels)`` or ``(window, 1, channels)``. Its last tap meets the current
            token. It may be None beside a ``token_kernel``.
        regions: Each token's document, ``(*batch, length)`` or ``(length,)``.
        pad_label: Tokens with it feed nothing and come out as exactly 0, skip or not.
        channels: The channels of ``x`` to convolve. None means all.
        in_gate: An array shaped like ``y``, or a slice, which means those channels of ``x``.
        out_gate: Likewise.
        skip: Likewise.
        token_kernel: ``(*batch, length, window, heads)``. It is added to ``kernel`` for that output
            token and each channel of the head, a head being a run of channels.
        split: Sizes that add up to the channels. ``y`` is then a tuple of separate arrays, such as
            queries, keys and values.
        l2_norm: A head size, or one for each part, with None for a part to leave. As the last step,
            each head is multiplied by ``rsqrt(its sum of squares + l2_epsilon)``.

    Returns:
        ``(*batch, length, channels)``, or with ``split`` a tuple of its parts.
    """
    operands = parse_mixer(x, kernel, token_kernel, bias, channels, in_gate, out_gate, skip)
    operands = operands.without_overlaps()
    arrays, count = operands.arrays, operands.arrays["kernel"].shape[-1]
    parts = parse_parts(split, l2_norm, l2_epsilon, count, arrays["x"].dtype)
    if count == 0:
        return _as_asked(split, parts.finish(arrays["x"][..., :0]))
    # The options are checked as those of the convolution inside.
    conv = parse_conv(
        {"x": arrays["x"][..., :count], "kernel": arrays["kernel"][:, None]}, activation, 1,
        "CAUSAL", "zeros", kernel_dilation, count, None, None, implementation, spatial_axis_names,
    ).with_labels(regions, None, pad_label)  # fmt: skip
    op = Mixer.around(conv.spec, tuple(map(operands.offsets.get, PER_TOKEN)), parts)
    names = conv.spec.mesh_axes[0] if conv.spec.mesh_axes else ()
    return _as_asked(split, mix(op, arrays | select(conv.arrays, "regions"), names))


@public(
    update_specs, "pool", *PER_TOKEN, "token_kernel", *REQUESTS, check_values=check_given_requests
)
def causal_conv1d_update(
    pool: ArrayInput,
    x: ArrayInput,
    kernel: ArrayInput | None,
    slots: ArrayInput,
    cumulative_lengths: ArrayInput | None = None,
    *,
    has_state: ArrayInput | None = None,
    rejected: ArrayInput | None = None,
    parents: ArrayInput | None = None,
    kernel_dilation: IntsLike = 1,
    bias: ArrayInput | None = None,
    activation: Activation = None,
    channels: slice | None = None,
    in_gate: ArrayInput | slice | None = None,
    out_gate: ArrayInput | slice | None = None,
    skip: ArrayInput | slice | None = None,
    token_kernel: ArrayInput | None = None,
    split: Sequence[int] | None = None,
    l2_norm: int | Sequence[int | None] | None = None,
    l2_epsilon: float = 1e-6,
    implementation: str | None = None,
) -> tuple[Any, jax.Array]:
    """Continues `causal_conv1d` for a batch of requests: prefill, decoding and rollback.

    Each request gets what one `causal_conv1d` on all its accepted tokens gives. A request with no
    tokens changes nothing. Indices that are known are checked; traced ones are brought into range,
    and never touch other memory. The other arguments are those of `causal_conv1d`.

    Args:
        pool: ``(slots, history, channels)``: each request's latest ``in_gate * u``, oldest first,
            with ``history >= (window - 1) * kernel_dilation``. Donate it to ``jit``, and only the
            named slots are written, in place.
        x: ``(tokens, width)``, the requests' new tokens end to end.
        slots: Where each request lives, no two in one place. A slot outside the pool, such as -1,
            is filler: it writes no state, and its outputs are 0.
        cumulative_lengths: 0, then the end of each request in ``x``. Tokens after the last give 0.
            None means one token each.
        has_state: For each request, false to begin anew, whatever its slot holds. None is all true.
        rejected: For each request, how many of its latest tokens to drop first: at most those of
            its last step, and at most ``history - (window - 1) * kernel_dilation``.
        parents: To verify a tree of drafts: for each token, the index in ``x`` of the earlier token
            of its request that it continues, or -1 for the stored state. A traced one that is
            neither counts as -1. The pool stays as it is, even with ``rejected``; an ordinary call
            with the accepted tokens commits them.
        token_kernel: ``(tokens, window, heads)``.

    Returns:
        The outputs, ``(tokens, channels)`` or with ``split`` a tuple of their parts, and the pool.
    """
    check_implementation(implementation)
    mixer = parse_mixer(x, kernel, token_kernel, bias, channels, in_gate, out_gate, skip)
    (dilation,) = positive_ints("kernel_dilation", kernel_dilation, 1)
    dilation = dilation if len(mixer.arrays["kernel"]) > 1 else 1
    states = parse_pool_of_states(pool, mixer, dilation)
    parts = parse_parts(split, l2_norm, l2_epsilon, states.shape[-1], mixer.arrays["x"].dtype)
    given = dict(
        zip(REQUESTS, (slots, cumulative_lengths, has_state, rejected, parents), strict=True)
    )
    reach = (len(mixer.arrays["kernel"]) - 1) * dilation
    requests = parse_requests(states, len(mixer.arrays["x"]), reach, given)
    slices = dict.fromkeys(mixer.offsets, mixer.arrays["x"])
    arrays = (
        {"pool": states} | mixer.arrays | slices | {r: jnp.asarray(a) for r, a in requests.items()}
    )
    offsets = tuple(mixer.offsets.get(role, 0) for role in PER_TOKEN)
    activation = parse_activation(activation)
    op = Update(offsets, activation, implementation, dilation, parts, has_kernel=kernel is not None)
    *outputs, states = bind_by_role(update_p, op, arrays)
    return _as_asked(split, list(map(with_stored_cotangent, outputs))), states
