"""A causal convolution, one chunk at a time."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jax_rrconv._src.arguments.checks import (
    Activation,
    ArrayInput,
    as_array,
    as_indices,
    holds,
    known_values,
    names_errors,
    warn,
)
from jax_rrconv._src.arguments.conv import float_values, parse_conv
from jax_rrconv._src.arguments.eager import ARRAYS, compiled_when_eager
from jax_rrconv._src.arguments.explicit_meshes import Arguments, entries, on_explicit_meshes
from jax_rrconv._src.arguments.geometry import IntsLike, parse_int, parse_kernel_size, parse_window
from jax_rrconv._src.arguments.labels import Labels, as_labels, parse_pad_label, too_wide, unify
from jax_rrconv._src.arguments.layout import parse_layout
from jax_rrconv._src.arguments.normalization import (
    check_given_weights,
    check_weight_sums,
    parse_normalization,
)
from jax_rrconv._src.arguments.result_sharding import CONV_ARRAYS, conv_spec
from jax_rrconv._src.core.derivatives import select
from jax_rrconv._src.core.mixer import Mixer, mix
from jax_rrconv._src.core.spec import Shape, is_depthwise

# The label of negative positions. Those of documents are at most 0.
_PADDING = 1
_STEP_ARRAYS = ("state", "reset", "lengths", "positions")


def _history(kernel_size: IntsLike, kernel_dilation: IntsLike) -> int:
    shape = parse_kernel_size(kernel_size)
    if len(shape) != 1:
        raise ValueError(f"a stream has 1 spatial axis, but the window has the shape {shape}.")
    return parse_window((0,), shape, 1, "VALID", kernel_dilation).extent[0] - 1


def _state_specs(state: Any) -> Any:
    """A state keeps its sharding, as the carry of a loop must."""
    return jax.tree.map(lambda leaf: PartitionSpec(*entries(leaf)), state)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class CausalState:
    """The last ``history = (kernel_size - 1) * kernel_dilation`` tokens of each stream.

    It is a pytree whose leaves all start with the batch axes.

    Attributes:
        values: ``(*batch, history, channels)``.
        regions: Their labels, ``(*batch, history)``.
        filled: Bool, ``(*batch, history)``; false before the start of a stream.
    """

    values: jax.Array
    regions: jax.Array
    filled: jax.Array

    @classmethod
    @names_errors
    def empty(
        cls,
        batch_shape: int | Sequence[int],
        kernel_size: IntsLike,
        channels: int,
        *,
        kernel_dilation: IntsLike = 1,
        dtype: DTypeLike = jnp.float32,
    ) -> "CausalState":
        """The state of streams that have not begun.

        Args:
            batch_shape: The axes of ``x`` before its length, as an int or a shape such as ``()``.
            kernel_size: The window's size.
            channels: The input channels.
            kernel_dilation: As in `causal_conv_step`.
            dtype: A float type that holds the values of ``x``.
        """
        sizes = batch_shape if isinstance(batch_shape, Sequence) else (batch_shape,)
        batch = [n if jax.export.is_symbolic_dim(n) else parse_int("batch_shape", n) for n in sizes]
        shape = (*batch, _history(kernel_size, kernel_dilation))
        if not jnp.issubdtype(dtype, jnp.floating):
            raise TypeError(f"dtype must be a float type; got {jnp.dtype(dtype)}.")
        values = jnp.zeros((*shape, parse_int("channels", channels)), dtype)
        return cls(values, jnp.zeros(shape, int), jnp.zeros(shape, bool))

    @names_errors
    @on_explicit_meshes(lambda _, arguments: _state_specs(arguments["self"]), "self", "rows")
    def reset(self, rows: ArrayInput) -> "CausalState":
        """The state with some streams begun anew. ``rows`` is bool, ``(*batch)``."""
        return _reset(self, "rows", rows)


def _reset(state: CausalState, name: str, value: Any) -> CausalState:
    rows, batch = as_array(name, value, "bools"), state.filled.shape[:-1]
    if rows.dtype != bool:
        raise TypeError(f"{name} must hold one bool for each stream; got {rows.dtype}.")
    if rows.shape not in ((), batch):
        raise ValueError(f"{name} has shape {rows.shape}; it must be the state's batch, {batch}.")
    gone = jnp.broadcast_to(rows, batch)[..., None]
    return CausalState(
        jnp.where(gone[..., None], 0, state.values),
        jnp.where(gone, 0, state.regions),
        state.filled & ~gone,
    )


def _check_state(state: Any, x: jax.Array, kernel: jax.Array, kernel_dilation: IntsLike) -> None:
    if not isinstance(state, CausalState):
        raise TypeError(f"state must come from CausalState.empty; got {type(state).__name__}.")
    history = _history(kernel.shape[:-2], kernel_dilation)
    wanted = (*x.shape[:-2], history, x.shape[-1])
    if state.values.shape != wanted:
        raise ValueError(
            f"state holds values of shape {state.values.shape}, but x of shape {x.shape}, a window "
            f"of {len(kernel)} and kernel_dilation={kernel_dilation!r} need {wanted}."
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


def _check_lengths(lengths: Any, length: int) -> None:
    known = known_values(lengths)
    if known is not None and ((known < 0) | (known > length)).any():
        raise ValueError(f"lengths must be from 0 to the chunk's {length} tokens; got {known}.")


def _check_given_values(given: Arguments) -> None:
    check_given_weights(given)
    if given.get("positions") is None:
        _check_implied_label(given.get("regions"), given.get("pad_label"))
    if given.get("lengths") is not None:
        _check_lengths(given["lengths"], given["x"].shape[-2])


def _parse_lengths(lengths: Any, batch: Shape, length: int) -> jax.Array:
    """With an axis for the tokens."""
    counts = as_indices("lengths", lengths)
    if counts.shape not in ((), batch):
        raise ValueError(f"lengths has shape {counts.shape}; it must be the batch, {batch}.")
    _check_lengths(counts, length)
    return jnp.broadcast_to(counts, batch).clip(0, length)[..., None]


def _follow_positions(state: CausalState, positions: jax.Array) -> tuple[CausalState, jax.Array]:
    """The state and the chunk's labels, with 0 for a row's last document and less for others.

    So labels never grow, and a later step without labels continues that document.
    """
    is_last = state.filled & (jnp.cumsum(state.filled[..., ::-1], -1)[..., ::-1] == 1)
    current = jnp.where(is_last, state.regions, 0).sum(-1, state.regions.dtype, keepdims=True)
    starts = (positions == 0).astype(state.regions.dtype)
    begun = starts.sum(-1, keepdims=True)
    past = jnp.broadcast_to(-begun, state.regions.shape)
    labels = jnp.where(positions < 0, _PADDING, starts.cumsum(-1) - begun)
    return CausalState(state.values, past, state.filled & (state.regions == current)), labels


def _advance(old: CausalState, joined: CausalState, counts: jax.Array) -> CausalState:
    """The state after each row's first ``counts`` tokens of the chunk."""
    axis, history = counts.ndim - 1, old.filled.shape[-1]
    indices = counts + lax.broadcasted_iota(counts.dtype, old.filled.shape, axis)

    def take(kept: jax.Array, rows: jax.Array) -> jax.Array:
        spread = lambda a: jnp.expand_dims(a, range(a.ndim, rows.ndim))
        taken = jnp.take_along_axis(rows, spread(indices), axis, mode="clip")
        return jnp.where(spread(counts == 0), kept, taken.astype(kept.dtype))

    return jax.tree.map(take, old, joined) if history else old


def _step_specs(mesh: AbstractMesh, arguments: Arguments) -> Any:
    return conv_spec(mesh, arguments), _state_specs(arguments["state"])


@names_errors
@compiled_when_eager(*ARRAYS, *_STEP_ARRAYS, check_values=_check_given_values)
@on_explicit_meshes(_step_specs, *_STEP_ARRAYS, *CONV_ARRAYS)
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
    kernel_dilation: IntsLike = 1,
    feature_group_count: int = 1,
    precision: lax.PrecisionLike = None,
    implementation: str | None = None,
) -> tuple[jax.Array, CausalState]:
    """Continues a `region_conv` with ``padding="CAUSAL"`` over one more chunk, of any length.

    The chunks' outputs, joined, are those of one call on the joined inputs. The state keeps its
    shapes and types, so this works under ``lax.scan``, and gradients flow through it to earlier
    chunks. The other arguments are those of `region_conv`.

    Args:
        state: From `CausalState.empty`, or from the previous step.
        x: ``(*batch, length, in_channels)``. A single token has length 1.
        kernel: ``(window, in_channels // feature_group_count, out_channels)``.
        regions: The chunk's labels, ``(*batch, length)`` or ``(length,)``. None is label 0,
            which with ``pad_label=0`` gets a warning.
        reset: Bool, ``(*batch)``: the streams that start anew with this chunk.
        lengths: ``(*batch)``. A row consumes only its first ``lengths`` tokens and gives 0 for the
            rest, so it may be padded on the right. With 0 it keeps its state.
        positions: In place of ``regions``, each token's position in its document: 0 begins one, a
            negative position is padding, and any other continues the last, across chunks too.
            ``pad_label`` is then not used. A stream must not mix this with ``regions``.

    Returns:
        The output, ``(*batch, length, out_channels)``, and the next state.
    """
    normalization = parse_normalization(normalize, empty_value)
    values = float_values(x, kernel, bias, residual)
    chunk = values["x"]
    layout = parse_layout(chunk.shape, values["kernel"].shape, None)
    _check_state(state, jnp.asarray(x), values["kernel"], kernel_dilation)
    if reset is not None:
        state = _reset(state, "reset", reset)

    batch, length, history = chunk.shape[:-2], chunk.shape[-2], state.filled.shape[-1]
    arrange = lambda name, a: layout.arrange_labels(name, a, batch, (length,), of_inputs=True)
    before, filled = state, jnp.ones((*batch, length), bool)
    if lengths is not None:
        counts = _parse_lengths(lengths, batch, length)
        filled = consumed = lax.broadcasted_iota(counts.dtype, filled.shape, len(batch)) < counts
        # What follows a row's tokens, even NaN, must reach no gradient.
        chunk = jnp.where(consumed[..., None], chunk, 0)
        if "residual" in values and values["residual"].shape[:-1] == consumed.shape:
            values["residual"] = jnp.where(consumed[..., None], values["residual"], 0)
    if positions is None:
        _check_implied_label(regions, pad_label)
        given = as_labels("regions", jnp.zeros(length, int) if regions is None else regions)
        labels, pad_label = _chunk_labels(state, arrange("regions", given), pad_label)
        labels = jnp.broadcast_to(labels, (*batch, length))
    elif regions is None:
        places = jnp.where(filled, arrange("positions", as_indices("positions", positions)), -1)
        state, labels = _follow_positions(state, places)
        filled, pad_label = places >= 0, _PADDING
    else:
        raise ValueError("positions stands in place of regions; pass one of them.")

    # Every label is an ordinary one, so empty slots borrow one that no output in reach has.
    unused = _unused_label(labels[..., :history]) if positions is None else _PADDING
    joined = CausalState(
        jnp.concatenate([state.values.astype(chunk.dtype), chunk], -2),
        jnp.concatenate([jnp.where(state.filled, state.regions, unused), labels], -1),
        jnp.concatenate([state.filled, filled], -1),
    )
    conv = parse_conv(
        values | {"x": joined.values}, activation, 1, "VALID", "zeros", kernel_dilation,
        feature_group_count, None, precision, implementation,
    )  # fmt: skip
    check_weight_sums(normalize, kernel, layout)
    conv = conv.with_labels(joined.regions, labels, pad_label)
    if is_depthwise(conv.arrays) and history and normalize is None and residual is None:
        # A mixer reads the state where it lies, so nothing is left that needs all of `joined`.
        arrays = {
            "x": chunk,
            "kernel": values["kernel"][:, 0],
            "past": state.values.astype(chunk.dtype),
        }
        y = mix(
            Mixer.around(conv.spec),
            arrays | select(values, "bias") | select(conv.arrays, "regions"),
        )
    else:
        y = conv.run(normalization)
    if lengths is not None:
        return jnp.where(consumed[..., None], y, 0), _advance(before, joined, counts)
    last = lambda new, old: lax.slice_in_dim(new, length, None, axis=len(batch)).astype(old.dtype)
    return y, jax.tree.map(last, joined, state)
