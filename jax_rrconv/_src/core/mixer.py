"""The primitives of a token mixer on packed rows, and the plain ones that define them.

    y = skip + out_gate * activation(bias + causal depthwise convolution of (in_gate * u))

``x`` is ``(*batch, length, width)``. ``u`` is a slice of its channels, and so may the gates and the
skip be; otherwise they are operands shaped like ``y``. ``kernel`` is ``(window, channels)``. An
operand ``past`` has the gated inputs before each row; ``regions`` then begins with their labels.

As with a convolution, the tangent stays in one piece so that its transpose can be one kernel.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_rrconv._src.core.derivatives import CHEAP_TO_RECOMPUTE, convolve, with_tangents
from jax_rrconv._src.core.marks import with_stored_cotangent
from jax_rrconv._src.core.operation import Dims, Operation, jvp_of, transpose_of
from jax_rrconv._src.core.padding import MeshAxes, neighbours
from jax_rrconv._src.core.primitives import vary_alike
from jax_rrconv._src.core.roles import PARAMETERS
from jax_rrconv._src.core.spec import (
    Arrays,
    ForcedFamily,
    Shaped,
    Spec,
    accumulator,
    forced_name,
    rounded,
)
from jax_rrconv._src.core.window import Window

# The arrays that have a row for each token.
PER_TOKEN = ("x", "in_gate", "out_gate", "skip")
_VALUES = (*PER_TOKEN, *PARAMETERS, "past")


@dataclasses.dataclass(frozen=True)
class Mixer:
    offsets: tuple[int | None, ...]  # for each of PER_TOKEN that is a slice of x, its first channel
    activation: str | None
    pad_label: int | None
    implementation: str | ForcedFamily | None
    dilation: int = 1
    mesh_axes: MeshAxes = ()  # inside shard_map, what splits the rows; no primitive has this
    operands: tuple[str, ...] = ()

    @classmethod
    def around(cls, spec: Spec, offsets: tuple[int | None, ...] = (0, None, None, None)) -> "Mixer":
        """The mixer whose convolution has this spec."""
        names = spec.mesh_axes[0] if spec.mesh_axes else ()
        return cls(
            offsets,
            spec.activation,
            spec.pad_label,
            spec.implementation,
            spec.window.dilation[0],
            names,
        )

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
        shape = (*arrays["x"].shape[:-1], arrays["kernel"].shape[-1])
        return [arrays["x"].update(shape=shape, weak_type=False)]

    def batch(self, size: Any, args: Sequence[Any], dims: Dims, op: Mixer) -> list[jax.Array]:
        is_parameter = [role.removeprefix("d") in PARAMETERS for role in op.operands]
        if self is mixer_backward_p or any(
            p and d is not None for p, d in zip(is_parameter, dims, strict=True)
        ):
            # Each example has its own parameters or their gradients, which convolutions know of.
            return self.batch_expansion(args, dims, op)

        def batched(role: str, array: jax.Array, dim: int | None) -> jax.Array:
            if dim is not None:
                return jnp.moveaxis(array, dim, 0)
            return jnp.broadcast_to(array, (1 if role == "regions" else size, *array.shape))

        operands = zip(op.operands, args, dims, is_parameter, strict=True)
        return bind_mixer(self, op, {r: a if p else batched(r, a, d) for r, a, d, p in operands})


mixer_p = MixerOperation("mixer", "forward")
mixer_tangent_p = MixerOperation("mixer_tangent", "tangent")
mixer_backward_p = MixerOperation("mixer_backward", "backward")


def bind_mixer(primitive: Operation, op: Mixer, arrays: Arrays) -> list[jax.Array]:
    op = dataclasses.replace(op, operands=tuple(arrays))
    return primitive.bind(*vary_alike(list(arrays.values())), op=op)


def _live(op: Mixer, arrays: Arrays, values: jax.Array) -> jax.Array:
    """Each factor is cleared under the pad label, so that NaN there reaches no gradient."""
    if op.pad_label is None:
        return values
    labels = arrays["regions"][..., arrays["regions"].shape[-1] - values.shape[-2] :]
    return jnp.where((labels != op.pad_label)[..., None], values, 0)


def gated(inputs: jax.Array, gate: jax.Array) -> jax.Array:
    wide = accumulator(inputs.dtype)
    return rounded(inputs.astype(wide) * gate.astype(wide), inputs.dtype)


def _inputs(op: Mixer, arrays: Arrays) -> jax.Array:
    inputs, gate = op.cut("x", arrays), op.cut("in_gate", arrays)
    assert inputs is not None
    return inputs if gate is None else gated(_live(op, arrays, inputs), _live(op, arrays, gate))


def define_mixer(op: Mixer, arrays: Arrays) -> list[jax.Array]:
    inputs, taps = _inputs(op, arrays), len(arrays["kernel"])
    length, low = inputs.shape[-2], (taps - 1) * op.dilation
    if "past" in arrays:
        inputs, low = jnp.concatenate([arrays["past"], inputs], -2), 0
    spec = Spec(
        Window(inputs.shape[-2:-1], (taps,), (1,), (op.dilation,), ((low, 0),)),
        op.pad_label,
        op.activation,
        (lax.Precision.HIGHEST,) * 2,
        "native" if op.forced_family else op.implementation,
        wide_gradients=arrays["kernel"].dtype != inputs.dtype,
        mesh_axes=(op.mesh_axes,) if op.mesh_axes else (),
    )
    shared = range(inputs.ndim - 2)
    operands = {
        "x": inputs[..., None],
        "kernel": jnp.expand_dims(arrays["kernel"][:, None, :, None], shared),
    }
    if "bias" in arrays:
        operands["bias"] = jnp.expand_dims(arrays["bias"][:, None], shared)
    if "regions" in arrays:
        operands |= {
            "regions": arrays["regions"],
            "out_regions": arrays["regions"][..., inputs.shape[-2] - length :],
        }
    y = convolve(spec, operands)[..., 0]

    gate, skip = op.cut("out_gate", arrays), op.cut("skip", arrays)
    if gate is None and skip is None:
        return [y]
    mixed = y.astype(accumulator(y.dtype))
    mixed = mixed if gate is None else mixed * _live(op, arrays, gate).astype(mixed.dtype)
    mixed = mixed if skip is None else mixed + skip.astype(mixed.dtype)
    return [_live(op, arrays, mixed).astype(y.dtype)]


def _primals(arrays: Arrays) -> dict[str, jax.Array]:
    return {role: a for role, a in arrays.items() if role in (*_VALUES, "regions")}


def _define_tangent(op: Mixer, arrays: Arrays) -> list[jax.Array]:
    tangents = {role: arrays[f"d{role}"] for role in op.values if f"d{role}" in arrays}
    return list(jvp_of(define_mixer, op, _primals(arrays), tangents)[1])


def _define_backward(op: Mixer, arrays: Arrays) -> list[jax.Array]:
    of_values = lambda *values: define_mixer(
        op, _primals(arrays) | dict(zip(op.values, values, strict=True))
    )
    return list(jax.vjp(of_values, *(arrays[role] for role in op.values))[1]([arrays["dy"]]))


def last_tokens(arrays: Arrays) -> dict[str, jax.Array]:
    """The same call on the tokens that the next shard's window reaches."""
    count = len(arrays["kernel"]) - 1
    tails = {role: a[..., -count:, :] for role, a in arrays.items() if role in PER_TOKEN}
    labels = {"regions": arrays["regions"][..., -count:]} if "regions" in arrays else {}
    return {"kernel": arrays["kernel"], **tails, **labels}


def takes_halo(op: Mixer, arrays: Mapping[str, Shaped]) -> bool:
    """Whether what a shard lacks is the end of the one before it."""
    return op.dilation == 1 and 1 < arrays["kernel"].shape[0] <= arrays["x"].shape[-2] + 1


def _from_previous(array: jax.Array, names: MeshAxes) -> jax.Array:
    return neighbours(array, 0, len(array), -1, False, names)[0]


def halo(op: Mixer, tails: Arrays, names: MeshAxes) -> jax.Array:
    """The ``past`` of a shard, given the `last_tokens` of each."""
    return _from_previous(_inputs(op, tails)[None], names)[0]


def with_halo(op: Mixer, arrays: Arrays, names: MeshAxes) -> dict[str, jax.Array]:
    tails = last_tokens(arrays)
    extended = {**arrays, "past": halo(op, tails, names)}
    if "regions" in arrays:
        earlier = _from_previous(tails["regions"][None], names)[0]
        extended["regions"] = jnp.concatenate([earlier, arrays["regions"]], -1)
    return extended


def mix(op: Mixer, arrays: Arrays) -> jax.Array:
    if op.mesh_axes and takes_halo(op, arrays):
        arrays = dict(zip(arrays, vary_alike(list(arrays.values())), strict=True))
        op, arrays = dataclasses.replace(op, mesh_axes=()), with_halo(op, arrays, op.mesh_axes)
    if op.mesh_axes or op.implementation == "xla" or len(arrays["kernel"]) > CHEAP_TO_RECOMPUTE:
        return with_stored_cotangent(define_mixer(op, arrays)[0])
    return with_stored_cotangent(bind_mixer(mixer_p, op, arrays)[0])


def _jvp(op: Mixer, arrays: Arrays, tangents: Arrays) -> tuple[Any, Any]:
    both = with_tangents(arrays, tangents)
    return bind_mixer(mixer_p, op, arrays), bind_mixer(mixer_tangent_p, op, both)


def _transpose_tangent(
    op: Mixer, cotangents: list[jax.Array], known: Arrays, linear: Mapping[str, Any]
) -> Arrays:
    if _primals(linear):
        return transpose_of(_define_tangent, op, cotangents, known, linear)
    results = bind_mixer(mixer_backward_p, op, _primals(known) | {"dy": cotangents[0]})
    return {f"d{role}": gradient for role, gradient in zip(op.values, results, strict=True)}


mixer_p.define(define_mixer, _jvp)
mixer_tangent_p.define(_define_tangent, transpose=_transpose_tangent)
mixer_backward_p.define(_define_backward)
