"""The primitives of a token mixer on packed rows, and the plain ones that define them.

    y = skip + out_gate * activation(bias + causal depthwise convolution of (in_gate * u))

``x`` is ``(*batch, length, width)``. ``u`` is a slice of its channels, and so may the gates and the
skip be; otherwise they are operands shaped like ``y``. ``kernel`` is ``(window, channels)``, and
``token_kernel``, ``(*batch, length, window, heads)``, adds to it. An operand ``past`` has the gated
inputs before each row; ``regions`` then begins with their labels. The results are the `Parts` of y.

As with a convolution, the tangent stays in one piece so that its transpose can be one kernel.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax

from jax_rrconv._src.core.derivatives import CHEAP_TO_RECOMPUTE, convolve, with_tangents
from jax_rrconv._src.core.epilogue import ACTIVATIONS
from jax_rrconv._src.core.marks import axes_at_risk, unsplit, with_stored_cotangent
from jax_rrconv._src.core.operation import Dims, Operation, jvp_of, mapped_first, transpose_of
from jax_rrconv._src.core.padding import MeshAxes, neighbours
from jax_rrconv._src.core.parts import WHOLE, Parts
from jax_rrconv._src.core.primitives import bind_by_role, vary_alike
from jax_rrconv._src.core.roles import PARAMETERS
from jax_rrconv._src.core.spec import Arrays, ForcedFamily, Spec, accumulator, forced_name, rounded
from jax_rrconv._src.core.token_taps import sum_over_taps
from jax_rrconv._src.core.window import Window

# The arrays that have a row for each token.
PER_TOKEN = ("x", "in_gate", "out_gate", "skip")
_VALUES = (*PER_TOKEN, *PARAMETERS, "token_kernel", "past")


@dataclasses.dataclass(frozen=True)
class Mixer:
    offsets: tuple[int | None, ...]  # for each of PER_TOKEN that is a slice of x, its first channel
    activation: str | None
    pad_label: int | None
    implementation: str | ForcedFamily | None
    dilation: int = 1
    parts: Parts = WHOLE
    operands: tuple[str, ...] = ()

    @classmethod
    def around(cls, spec: Spec, offsets: Any = (0, None, None, None), parts: Parts = WHOLE) -> Self:
        """The mixer whose convolution has this spec."""
        (dilation,) = spec.window.dilation
        return cls(offsets, spec.activation, spec.pad_label, spec.implementation, dilation, parts)

    def reach(self, arrays: Arrays) -> int:
        """How many tokens before its own an output reads."""
        return (len(arrays["kernel"]) - 1) * self.dilation

    @property
    def forced_family(self) -> str:
        """The family of mixer kernels that was asked for, if one was."""
        name = forced_name(self.implementation)
        return name if name.partition("-")[0] == "mixer" else ""

    @property
    def values(self) -> tuple[str, ...]:
        """The operands that have gradients, in the order of a backward pass's results."""
        return tuple(role for role in self.operands if role in _VALUES)

    def cut(self, role: str, arrays: Arrays) -> jax.Array | None:
        """One of PER_TOKEN as an array shaped like y, if the call has it."""
        first, count = self.offsets[PER_TOKEN.index(role)], arrays["kernel"].shape[-1]
        if first is None:
            return arrays.get(role)
        return lax.slice_in_dim(arrays["x"], first, first + count, axis=-1)


class MixerOperation(Operation):
    def result_types(self, *avals: Any, op: Mixer) -> list[Any]:
        arrays = dict(zip(op.operands, avals, strict=True))
        if "dy" in arrays:
            return [arrays[role].update(weak_type=False) for role in op.values]
        return op.parts.types(arrays["x"], arrays["kernel"].shape[-1])

    def batch(self, size: Any, args: Sequence[Any], dims: Dims, op: Mixer) -> list[jax.Array]:
        operands = dict(zip(op.operands, zip(args, dims, strict=True), strict=True))
        parameters = [role for role in operands if role.removeprefix("d") in PARAMETERS]
        if self is mixer_backward_p or any(operands[role][1] is not None for role in parameters):
            # Each example has its own parameters or their gradients, which convolutions know of.
            return self.batch_expansion(args, dims, op)
        arrays = {
            role: a if role in parameters else mapped_first(1 if role == "regions" else size, a, d)
            for role, (a, d) in operands.items()
        }
        return bind_by_role(self, op, arrays)


mixer_p = MixerOperation("mixer", "forward")
mixer_tangent_p = MixerOperation("mixer_tangent", "tangent")
mixer_backward_p = MixerOperation("mixer_backward", "backward")


def _own_labels(arrays: Arrays) -> jax.Array:
    """Without those of ``past``."""
    return arrays["regions"][..., arrays["regions"].shape[-1] - arrays["x"].shape[-2] :]


def _live(op: Mixer, arrays: Arrays, values: jax.Array) -> jax.Array:
    """Each factor is cleared under the pad label, so that NaN there reaches no gradient."""
    if op.pad_label is None:
        return values
    return jnp.where((_own_labels(arrays) != op.pad_label)[..., None], values, 0)


def gated(inputs: jax.Array, gate: jax.Array) -> jax.Array:
    wide = accumulator(inputs.dtype)
    return rounded(inputs.astype(wide) * gate.astype(wide), inputs.dtype)


def _inputs(op: Mixer, arrays: Arrays) -> jax.Array:
    inputs, gate = op.cut("x", arrays), op.cut("in_gate", arrays)
    assert inputs is not None
    return inputs if gate is None else gated(_live(op, arrays, inputs), _live(op, arrays, gate))


def _convolved(op: Mixer, arrays: Arrays, inputs: jax.Array, window: Window) -> jax.Array:
    spec = Spec(
        window,
        op.pad_label,
        op.activation,
        (lax.Precision.HIGHEST,) * 2,
        "native" if op.forced_family else op.implementation,
        wide_gradients=arrays["kernel"].dtype != inputs.dtype,
    )
    shared = range(inputs.ndim - 2)
    operands = {
        "x": inputs[..., None],
        "kernel": jnp.expand_dims(arrays["kernel"][:, None, :, None], shared),
    }
    if "bias" in arrays:
        operands["bias"] = jnp.expand_dims(arrays["bias"][:, None], shared)
    if "regions" in arrays:
        operands |= {"regions": arrays["regions"], "out_regions": _own_labels(arrays)}
    return convolve(spec, operands)[..., 0]


def _weighed_by_token(op: Mixer, arrays: Arrays, inputs: jax.Array, window: Window) -> jax.Array:
    axis, length = inputs.ndim - 2, arrays["x"].shape[-2]
    whole = lambda array: unsplit(array, [axis] * bool(axes_at_risk(window)))
    before = lambda a: [window.padding[0] if i == axis else (0, 0) for i in range(a.ndim)]

    def shifted(array: jax.Array, tap: Any) -> jax.Array:
        padded, start = jnp.pad(whole(array), before(array)), tap * op.dilation
        if isinstance(tap, int):
            return whole(lax.slice_in_dim(padded, start, start + length, axis=axis))
        return whole(lax.dynamic_slice_in_dim(unsplit(padded, [axis]), start, length, axis))

    def read(tap: Any) -> tuple[jax.Array, jax.Array]:
        counts = shifted(jnp.ones((*[1] * axis, inputs.shape[axis]), bool), tap)
        if "regions" in arrays:
            counts &= shifted(arrays["regions"], tap) == _own_labels(arrays)
        if op.pad_label is not None:
            counts &= _own_labels(arrays) != op.pad_label
        return shifted(inputs, tap), counts

    sums = sum_over_taps(arrays, read)
    return _live(op, arrays, sums if op.activation is None else ACTIVATIONS[op.activation](sums))


def define_mixer(op: Mixer, arrays: Arrays) -> list[jax.Array]:
    if op.parts != WHOLE:
        return op.parts.finish(*mix(dataclasses.replace(op, parts=WHOLE), arrays))
    inputs, taps, low = _inputs(op, arrays), len(arrays["kernel"]), op.reach(arrays)
    if "past" in arrays:
        inputs, low = jnp.concatenate([arrays["past"], inputs], -2), 0
    window = Window(inputs.shape[-2:-1], (taps,), (1,), (op.dilation,), ((low, 0),))
    y = (_weighed_by_token if "token_kernel" in arrays else _convolved)(op, arrays, inputs, window)

    gate, skip = op.cut("out_gate", arrays), op.cut("skip", arrays)
    if gate is None and skip is None:
        return [y.astype(inputs.dtype)]
    mixed = y.astype(accumulator(y.dtype))
    mixed = mixed if gate is None else mixed * _live(op, arrays, gate).astype(mixed.dtype)
    mixed = mixed if skip is None else mixed + skip.astype(mixed.dtype)
    return [_live(op, arrays, mixed).astype(inputs.dtype)]


def _primals(arrays: Arrays) -> dict[str, jax.Array]:
    return {role: a for role, a in arrays.items() if role in (*_VALUES, "regions")}


def _define_tangent(op: Mixer, arrays: Arrays) -> list[jax.Array]:
    tangents = {role: arrays[f"d{role}"] for role in op.values if f"d{role}" in arrays}
    return list(jvp_of(define_mixer, op, _primals(arrays), tangents)[1])


def _define_backward(op: Mixer, arrays: Arrays) -> list[jax.Array]:
    of_values = lambda *values: define_mixer(
        op, _primals(arrays) | dict(zip(op.values, values, strict=True))
    )
    cotangents = [arrays[role] for role in op.parts.roles("dy")]
    return list(jax.vjp(of_values, *(arrays[role] for role in op.values))[1](cotangents))


def last_tokens(op: Mixer, arrays: Arrays) -> dict[str, jax.Array]:
    """The same call on the tokens that the windows of later shards reach."""
    count = op.reach(arrays)
    tails = {role: a[..., -count:, :] for role, a in arrays.items() if role in PER_TOKEN}
    labels = {"regions": arrays["regions"][..., -count:]} if "regions" in arrays else {}
    return {"kernel": arrays["kernel"], **tails, **labels}


def _from_earlier(array: jax.Array, axis: int, count: int, names: MeshAxes) -> jax.Array:
    return jnp.concatenate(neighbours(array, array.ndim + axis, count, -1, False, names), axis)


def halo(op: Mixer, tails: Arrays, names: MeshAxes) -> jax.Array:
    """The ``past`` of a shard, given the `last_tokens` of each."""
    return _from_earlier(_inputs(op, tails), -2, op.reach(tails), names)


def with_halo(op: Mixer, arrays: Arrays, names: MeshAxes) -> dict[str, jax.Array]:
    tails = last_tokens(op, arrays)
    extended = {**arrays, "past": halo(op, tails, names)}
    if "regions" in arrays:
        earlier = _from_earlier(tails["regions"], -1, op.reach(arrays), names)
        extended["regions"] = jnp.concatenate([earlier, arrays["regions"]], -1)
    return extended


def mix(op: Mixer, arrays: Arrays, names: MeshAxes = ()) -> list[jax.Array]:
    """``names`` are the mesh axes that split the tokens, inside ``shard_map``."""
    if names and op.reach(arrays) and arrays["x"].shape[-2]:
        arrays = dict(zip(arrays, vary_alike(list(arrays.values())), strict=True))
        arrays = with_halo(op, arrays, names)
    is_long = len(arrays["kernel"]) > CHEAP_TO_RECOMPUTE and "token_kernel" not in arrays
    is_fused = op.implementation != "xla" and not is_long
    results = bind_by_role(mixer_p, op, arrays) if is_fused else define_mixer(op, arrays)
    return list(map(with_stored_cotangent, results))


def _jvp(op: Mixer, arrays: Arrays, tangents: Arrays) -> tuple[Any, Any]:
    both = with_tangents(arrays, tangents)
    return bind_by_role(mixer_p, op, arrays), bind_by_role(mixer_tangent_p, op, both)


def _transpose_tangent(
    op: Mixer, cotangents: list[jax.Array], known: Arrays, linear: Mapping[str, Any]
) -> Arrays:
    if _primals(linear):
        return transpose_of(_define_tangent, op, cotangents, known, linear)
    named = dict(zip(op.parts.roles("dy"), cotangents, strict=True))
    results = bind_by_role(mixer_backward_p, op, _primals(known) | named)
    return {f"d{role}": gradient for role, gradient in zip(op.values, results, strict=True)}


mixer_p.define(define_mixer, _jvp)
mixer_tangent_p.define(_define_tangent, transpose=_transpose_tangent)
mixer_backward_p.define(_define_backward)
