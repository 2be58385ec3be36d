"""A causal convolution, one chunk at a time."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh
from jax.typing import ArrayLike

from jax_rrconv._src.api.causal_state import (
    PADDING,
    CausalState,
    advance,
    follow_positions,
    reset_rows,
    spread,
    state_specs,
    with_first_frame,
)
from jax_rrconv._src.arguments.checks import (
    Activation,
    ArrayInput,
    as_indices,
    holds,
    known_values,
    warn,
)
from jax_rrconv._src.arguments.conv import float_values, parse_conv
from jax_rrconv._src.arguments.explicit_meshes import Arguments
from jax_rrconv._src.arguments.geometry import IntsLike, PaddingLike, positive_ints
from jax_rrconv._src.arguments.labels import Labels, as_labels, parse_pad_label, too_wide, unify
from jax_rrconv._src.arguments.layout import parse_layout
from jax_rrconv._src.arguments.normalization import (
    check_given_weights,
    check_weight_sums,
    parse_normalization,
)
from jax_rrconv._src.arguments.padding import PaddingMode
from jax_rrconv._src.arguments.public import public
from jax_rrconv._src.arguments.result_sharding import conv_spec
from jax_rrconv._src.arguments.stream import Stream, parse_stream
from jax_rrconv._src.core.derivatives import select
from jax_rrconv._src.core.mixer import Mixer, mix
from jax_rrconv._src.core.spec import Shape, is_depthwise


def _check_state(state: Any, x: jax.Array, stream: Stream) -> None:
    if not isinstance(state, CausalState):
        raise TypeError(f"state must come from CausalState.empty; got {type(state).__name__}.")
    w = stream.window
    wanted = (*x.shape[: -1 - w.rank], stream.history, *x.shape[-w.rank :])
    if state.values.shape != wanted:
        raise ValueError(
            f"state holds values of shape {state.values.shape}, but x of shape {x.shape}, a window "
            f"of {w.shape[0]} along time, transpose={stream.transposed}, strides={w.strides[0]} "
            f"and kernel_dilation={w.dilation[0]} need {wanted}."
        )
    if not holds(state.values.dtype, x.dtype):
        raise TypeError(
            f"state holds {state.values.dtype}, which would round x, of type {x.dtype}. Pass "
            "that dtype to CausalState.empty."
        )


def _chunk_labels(
    state: CausalState, labels: Labels, pad_label: Any
) -> tuple[jax.Array, int | None]:
    """Labels in the state's type. They cannot be renumbered: a later chunk must agree."""
    if not too_wide(labels):
        ins, _, pad_label = unify(labels, labels, parse_pad_label(pad_label))
        if ins.dtype.itemsize <= state.regions.dtype.itemsize:
            return ins.astype(state.regions.dtype), pad_label
    raise ValueError(
        f"regions has labels that need 64 bits, and the state holds {state.regions.dtype}. "
        "Renumber them, or enable jax_enable_x64 before making the state."
    )


def _unused_label(labels: jax.Array) -> jax.Array:
    """For each row, a label that it lacks: the first of a gap, on the circle of integers."""
    if labels.shape[-1] == 1:  # decoding, where a sort would add launches to every token
        return labels + 1
    used = jnp.sort(jnp.pad(labels, [(0, 0)] * (labels.ndim - 1) + [(0, 1)]))  # never empty
    step = jnp.roll(used, -1, -1) - used
    lowest = jnp.iinfo(labels.dtype).min
    return jnp.where((step != 0) & (step != 1), used, lowest).max(-1, keepdims=True) + 1


def _check_implied_label(regions: Any, pad_label: Any) -> None:
    if regions is None and parse_pad_label(pad_label) == 0:
        warn(
            "regions=None gives every token the label 0, which is the pad_label, so all outputs "
            "are 0. Pass the tokens' labels as regions, such as jnp.ones(length, int)."
        )


def _check_lengths(lengths: Any, length: int, stride: int) -> None:
    known = known_values(lengths)
    if known is not None and ((known < 0) | (known > length)).any():
        raise ValueError(f"lengths must be from 0 to the chunk's {length} tokens; got {known}.")
    if known is not None and (known % stride).any():
        raise ValueError(f"lengths must be multiples of the stride, {stride}; got {known}.")


def _check_given_values(given: Arguments) -> None:
    check_given_weights(given)
    if given.get("positions") is None:
        _check_implied_label(given.get("regions"), given.get("pad_label"))
    if given.get("lengths") is not None:
        rank = given["kernel"].ndim - 2
        strides = positive_ints("strides", given.get("strides") or 1, rank)
        stride = 1 if given.get("transpose") else strides[0]
        _check_lengths(given["lengths"], given["x"].shape[-1 - rank], stride)


def _parse_lengths(lengths: Any, batch: Shape, length: int, stride: int) -> jax.Array:
    counts = as_indices("lengths", lengths)
    if counts.shape not in ((), batch):
        raise ValueError(f"lengths has shape {counts.shape}; it must be the batch, {batch}.")
    _check_lengths(counts, length, stride)
    return jnp.broadcast_to(counts, batch).clip(0, length) // stride * stride


def _parse_positions(positions: Any, batch: Shape, length: int) -> jax.Array:
    """One for each frame, as for the labels of a sequence."""
    layout = parse_layout((*batch, length, 1), (1, 1, 1), None)
    places = as_indices("positions", positions)
    return jnp.asarray(layout.arrange_labels("positions", places, batch, (length,), of_inputs=True))


def _before(counts: jax.Array, length: int) -> jax.Array:
    """``(*batch, length)``: whether a frame is among its row's first ``counts``."""
    frames = lax.broadcasted_iota(counts.dtype, (*counts.shape, length), counts.ndim)
    return frames < counts[..., None]


def _only(frames: jax.Array, values: jax.Array) -> jax.Array:
    return jnp.where(spread(frames, values), values, 0)


def _step_specs(mesh: AbstractMesh, arguments: Arguments) -> Any:
    return conv_spec(mesh, arguments), state_specs(arguments["state"])


@public(_step_specs, "state", "reset", "lengths", "positions", check_values=_check_given_values)
def causal_conv_step(
    state: CausalState,
    x: ArrayInput,
    kernel: ArrayInput,
    regions: ArrayInput | None = None,
    *,
    reset: ArrayInput | None = None,
    lengths: ArrayInput | None = None,
    positions: ArrayInput | None = None,
    pad_label: int | None = None,
    normalize: str | None = None,
    empty_value: ArrayLike = 0,
    bias: ArrayInput | None = None,
    residual: ArrayInput | None = None,
    activation: Activation = None,
    strides: IntsLike = 1,
    padding: PaddingLike | None = None,
    padding_mode: PaddingMode = "zeros",
    transpose: bool = False,
    transpose_kernel: bool = False,
    kernel_dilation: IntsLike = 1,
    feature_group_count: int = 1,
    precision: lax.PrecisionLike = None,
    implementation: str | None = None,
) -> tuple[jax.Array, CausalState]:
    """Continues a causal `region_conv` or `region_conv_transpose` over one more chunk.

    The chunks' outputs, joined, are those of one call on the joined inputs, however they are cut.
    The state keeps its shapes and types, so this works under ``lax.scan``, and gradients flow
    through it to earlier chunks. The other arguments are those of that one call.

    Args:
        state: From `CausalState.empty`, or from the previous step.
        x: ``(*batch, length, *frame_shape, in_channels)``. The stream runs along ``length``, and a
            single token has length 1. A video has a ``frame_shape``, its height and width.
        kernel: ``(*window, in_channels // feature_group_count, out_channels)``.
        regions: The chunk's labels, ``(*batch, length, *frame_shape)`` or without the batch. None
            is label 0, which with ``pad_label=0`` gets a warning.
        reset: Bool, ``(*batch)``: the streams that start anew with this chunk.
        lengths: ``(*batch)``. A row consumes only its first ``lengths`` tokens and gives 0 for the
            rest, so it may be padded on the right. With 0 it keeps its state.
        positions: In place of ``regions``, each token's position in its document: 0 begins one, a
            negative position is padding, and any other continues the last, across chunks too.
            ``pad_label`` is then not used. A stream must not mix this with ``regions``.
        strides: Unless transposed, the first must divide ``length`` and ``lengths``. Traced
            ``lengths`` are rounded down to a multiple.
        padding: None is ``dilated_window - stride`` before the stream and none after it, as codecs
            have, which at stride 1 is ``"CAUSAL"``; and ``"SAME"`` within a frame. Any other must
            also keep each output from reading past its own stride.
        padding_mode: ``"edge"`` repeats a stream's first frame before it. To pad within a frame
            with anything but zeros, give a mode for each axis.
        transpose: Whether the one call is `region_conv_transpose`, of whose ``"VALID"`` outputs the
            stream gives the first ``length * stride``. Each has the label of its own frame.

    Returns:
        The output, ``(*batch, its length, *its frame_shape, out_channels)``, and the next state.
    """
    normalization = parse_normalization(normalize, empty_value)
    values = float_values(x, kernel, bias, residual)
    chunk, window = values["x"], values["kernel"].shape[:-2]
    layout = parse_layout(chunk.shape, values["kernel"].shape, None)
    batch, (length, *frame) = chunk.shape[: -1 - layout.rank], chunk.shape[-1 - layout.rank : -1]
    stream = parse_stream(
        frame, window, strides, padding, padding_mode, kernel_dilation, transpose, transpose_kernel
    )
    if stream.transposed and normalize is not None:
        raise ValueError(f"normalize={normalize!r} must be None with transpose=True.")
    out_shape, history = stream.out_shape(length), stream.history
    _check_state(state, jnp.asarray(x), stream)
    if reset is not None:
        state = reset_rows(state, "reset", reset)

    before, filled = state, jnp.ones((*batch, length), bool)
    if lengths is not None:
        counts = _parse_lengths(lengths, batch, length, stream.frames_in)
        filled = _before(counts, length)
        given_out = _before(counts // stream.frames_in * stream.frames_out, out_shape[0])
        # What follows a row's tokens, even NaN, must reach no gradient.
        chunk = _only(filled, chunk)
        if "residual" in values and values["residual"].shape[:-1] == (*batch, *out_shape):
            values["residual"] = _only(given_out, values["residual"])
    if positions is None:
        _check_implied_label(regions, pad_label)
        grid = length, *frame
        given = as_labels("regions", jnp.zeros(grid, int) if regions is None else regions)
        arranged = layout.arrange_labels("regions", given, batch, grid)
        labels, pad_label = _chunk_labels(state, arranged, pad_label)
    elif regions is None:
        places = jnp.where(filled, _parse_positions(positions, batch, length), -1)
        state, labels = follow_positions(state, places)
        filled, labels, pad_label = places >= 0, spread(labels, state.regions), PADDING
    else:
        raise ValueError("positions stands in place of regions; pass one of them.")
    new = CausalState(chunk, jnp.broadcast_to(labels, chunk.shape[:-1]), filled)
    if stream.repeats_first_frame and history and length:
        state = with_first_frame(state, before, new)

    # Every label is an ordinary one, so empty slots borrow one that no output in reach has.
    unused: Any = PADDING
    if regions is not None:
        reach = min(history + stream.frames_in - 1, length)
        in_reach = lax.slice_in_dim(new.regions, 0, reach, axis=len(batch))
        unused = spread(_unused_label(lax.collapse(in_reach, len(batch))), state.regions)
    past = CausalState(
        state.values.astype(chunk.dtype),
        jnp.where(spread(state.filled, state.regions), state.regions, unused),
        state.filled,
    )
    joined = jax.tree.map(lambda *parts: jnp.concatenate(parts, len(batch)), past, new)
    conv = parse_conv(
        values | {"x": joined.values}, activation, strides, stream.padding(length),
        stream.padding_mode, kernel_dilation, feature_group_count, None, precision, implementation,
        transpose_kernel=transpose_kernel if stream.transposed else None,
    )  # fmt: skip
    check_weight_sums(normalize, kernel, layout)
    conv = conv.with_labels(joined.regions, stream.out_labels(new.regions), pad_label)
    is_mixer = is_depthwise(conv.arrays) and stream.window.strides == (1,) and not stream.transposed
    if is_mixer and history and normalize is None and residual is None:
        # A mixer reads the state where it lies, so nothing is left that needs all of `joined`.
        arrays = {"x": chunk, "kernel": values["kernel"][:, 0], "past": past.values}
        (y,) = mix(
            Mixer.around(conv.spec),
            arrays | select(values, "bias") | select(conv.arrays, "regions"),
        )
    else:
        y = conv.run(normalization)
    if lengths is not None:
        return _only(given_out, y), advance(before, joined, counts)
    last = lambda new, old: lax.slice_in_dim(new, length, None, axis=len(batch)).astype(old.dtype)
    return y, jax.tree.map(last, joined, state) if length else before
