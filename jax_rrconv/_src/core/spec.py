"""The static description of a convolution, and what follows from it and its arrays.

vmap adds a batch axis and copies nothing. Batch and group sizes are read from the arrays and never
stored in a `Spec`, so that a shard of either is a smaller problem with the same spec.
"""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Literal, Protocol

import jax
import jax.numpy as jnp
from jax import lax

from jax_rrconv._src.core.padding import MeshAxes
from jax_rrconv._src.core.roles import OUTPUTS, PARAMETERS, ROLES, Axes
from jax_rrconv._src.core.window import Pool, Window

Shape = tuple[int, ...]
Arrays = Mapping[str, jax.Array]
# What a call computes. No kernel computes a tangent, which is forward mode.
Direction = Literal["forward", "input_grad", "kernel_grad", "backward", "tangent", "update"]


class Shaped(Protocol):
    """An array or its abstract value."""

    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> jnp.dtype: ...


@dataclasses.dataclass(frozen=True)
class ForcedFamily:
    """An ``implementation`` for tests: one kernel family or an error. Family names may change."""

    name: str


def forced_name(implementation: str | ForcedFamily | None) -> str:
    """The family that was asked for, or "" for any, as a custom call spells it."""
    return implementation.name if isinstance(implementation, ForcedFamily) else ""


@dataclasses.dataclass(frozen=True)
class Spec:
    window: Window
    pad_label: int | None
    activation: str | None
    precision: tuple[lax.Precision, lax.Precision]
    implementation: str | ForcedFamily | None
    pool: Pool | None = None
    normalize: str | None = None
    # Whether the taps' maximum takes the place of their weighted sum.
    maximum: bool = False
    # Whether the labels only tell valid pixels (1) from holes (0, the pad label).
    holes: bool = False
    # Whether every input that an output reaches has its label, unless that is the pad label.
    whole_windows: bool = False
    # Whether kernel and bias may be float32 beside half values, which they are then rounded to.
    # Their gradients are float32.
    wide_gradients: bool = False
    # Whether the program also takes the gradient of the kernel. Only prices depend on it.
    trains_kernel: bool = False
    # Whether the call stands in for lax's convolution, which then runs wherever no kernel does.
    replaces_lax: bool = False
    # Inside shard_map, what splits each spatial axis. `bind` exchanges the halos, so no primitive
    # has this.
    mesh_axes: tuple[MeshAxes, ...] = ()
    # Whether the back end gets its batch as (images, sets). Only the lowering sets this.
    images_first: bool = False

    def linear(self) -> "Spec":
        return dataclasses.replace(self, activation=None, pool=None, normalize=None)

    def unpooled(self) -> "Spec":
        return dataclasses.replace(self, pool=None)

    def role_rank(self, role: str) -> int:
        """How many axes follow the batch axes."""
        axes = ROLES[role]
        if axes is Axes.CHANNELS:
            return 2
        return self.window.rank + {Axes.PIXELS: 0, Axes.KERNEL: 3}.get(axes, 2)

    def batch_of(self, role: str, array: Shaped) -> Shape:
        return array.shape[: len(array.shape) - self.role_rank(role)]

    def batch_shape(self, arrays: Mapping[str, Shaped]) -> Shape:
        return jnp.broadcast_shapes(*(self.batch_of(role, a) for role, a in arrays.items()))


@dataclasses.dataclass(frozen=True)
class Op:
    """What one primitive call computes. This is the primitives' only parameter."""

    spec: Spec
    operands: tuple[str, ...]
    results: tuple[str, ...]
    # For each batch axis, whether dkernel and dbias keep it. They are summed over the others.
    kept: tuple[bool, ...] | None = None

    @property
    def implementation(self) -> str | ForcedFamily | None:
        return self.spec.implementation

    @property
    def has_epilogue(self) -> bool:
        return self.spec.activation is not None or bool({"bias", "residual"} & set(self.operands))

    def result_shapes(self, arrays: Mapping[str, Shaped]) -> dict[str, Shape]:
        window, batch = self.spec.window, self.spec.batch_shape(arrays)
        ins, groups, outs = channels(arrays)
        kept = self.kept or (False,) * len(batch)
        summed = tuple(size if keep else 1 for size, keep in zip(batch, kept, strict=True))
        last = window if self.spec.pool is None else self.spec.pool.window
        counts = self.spec.normalize == "count"
        shapes = {
            Axes.INPUT: (*batch, *window.in_shape, groups, ins),
            Axes.SUMS: (*batch, *window.out_shape, groups, outs),
            Axes.OUTPUT: (*batch, *last.out_shape, groups, outs),
            Axes.FACTORS: (*batch, *window.out_shape, *((1, 1) if counts else (groups, outs))),
            Axes.KERNEL: (*summed, *window.shape, ins, groups, outs),
            Axes.CHANNELS: (*summed, groups, outs),
        }
        return {role: shapes[ROLES[role]] for role in self.results}

    def result_dtype(self, role: str, arrays: Mapping[str, Shaped]) -> jnp.dtype:
        if role == "winners":
            # A maximum keeps the last value for windows in which no tap counts.
            is_long = self.spec.maximum and self.spec.window.taps > 255
            return jnp.dtype(jnp.int32 if is_long else jnp.uint8)
        is_wide = role == "factors" or (self.spec.wide_gradients and role in ("dkernel", "dbias"))
        return accumulator(value_dtype(arrays)) if is_wide else value_dtype(arrays)


def channels(arrays: Mapping[str, Shaped]) -> Shape:
    """``(in_per_group, groups, out_per_group)``."""
    if "kernel" in arrays:
        return arrays["kernel"].shape[-3:]
    return (arrays["x"].shape[-1], *arrays["dy"].shape[-2:])


def has_outputs(arrays: Mapping[str, Shaped]) -> bool:
    return any(role in arrays for role in OUTPUTS)


def is_depthwise(arrays: Mapping[str, Shaped]) -> bool:
    ins, _, outs = channels(arrays)
    return ins == outs == 1


def value_dtype(arrays: Mapping[str, Shaped]) -> jnp.dtype:
    return arrays["x" if "x" in arrays else "dy"].dtype


def operand_dtype(role: str, arrays: Mapping[str, Shaped]) -> jnp.dtype:
    """The type in which a back end gets an operand."""
    is_rounded = role in PARAMETERS and not is_quantized(arrays)
    return value_dtype(arrays) if is_rounded else arrays[role].dtype


def is_quantized(arrays: Mapping[str, Shaped]) -> bool:
    return "scale" in arrays


def parameter_type(dtype: jnp.dtype, parameters: Iterable[Shaped]) -> jnp.dtype:
    """That of the values, unless a parameter is wider than their half type."""
    is_wider = (jnp.issubdtype(p.dtype, jnp.floating) and p.dtype.itemsize > 2 for p in parameters)
    return accumulator(dtype) if any(is_wider) else dtype


def rounded(array: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """As ``astype``, but XLA cannot skip the rounding when a wider type follows."""
    if array.dtype.itemsize > dtype.itemsize:
        array = jax.lax.reduce_precision(array, jnp.finfo(array.dtype).nexp, jnp.finfo(dtype).nmant)
    return array.astype(dtype)


def accumulator(dtype: jnp.dtype) -> jnp.dtype:
    if dtype == jnp.int8:
        return jnp.dtype(jnp.int32)
    return jnp.dtype(jnp.float64 if dtype == jnp.float64 else jnp.float32)
