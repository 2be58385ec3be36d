"""The static description of a convolution, and the roles and shapes of the arrays in it.

Below the public functions every array has the same number of leading *batch axes*, each either
full or of size 1 (shared), followed by the axes of its role:

    x, dx              (*in_shape, groups, in_per_group)
    y, dy, residual    (*out_shape, groups, out_per_group)
    kernel, dkernel    (*window, in_per_group, groups, out_per_group)
    bias, dbias        (groups, out_per_group)
    scale, out_scale   (groups, out_per_group)
    regions            in_shape
    out_regions        out_shape

With pooling, y and dy have the pool's output shape, and so has winners. Derivatives take y and
winners as output and output_winners, and give dz, the cotangent before activation and pooling.

vmap adds a batch axis and copies nothing. Batch and group sizes are read from the arrays and never
stored in a `Spec`, so that a shard of either is a smaller problem with the same spec.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Literal, Protocol

import jax
import jax.numpy as jnp
from jax import lax

from jax_rrconv._compat import MAXIMUM_DROPS_NAN
from jax_rrconv._window import Pool, Window

Shape = tuple[int, ...]
Arrays = Mapping[str, jax.Array]
Direction = Literal["forward", "input_grad", "kernel_grad", "backward"]

LABELS = ("regions", "out_regions")
OUTPUTS = ("output", "output_winners")
PER_CHANNEL = ("bias", "dbias", "scale", "out_scale")


def _relu_by_selection(z: jax.Array) -> jax.Array:
    """``jax.nn.relu``, with its slope of 0 at NaN, but without a maximum."""
    return jnp.where(z > 0, z, jnp.where(jnp.isnan(z), jnp.nan, 0).astype(z.dtype))


ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "relu": _relu_by_selection if MAXIMUM_DROPS_NAN else jax.nn.relu,
    "sigmoid": jax.nn.sigmoid,
    "hard_swish": jax.nn.hard_swish,
    "silu": jax.nn.silu,
    "gelu": jax.nn.gelu,
}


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


@dataclasses.dataclass(frozen=True)
class Spec:
    window: Window
    pad_label: int | None
    activation: str | None
    precision: tuple[lax.Precision, lax.Precision]
    implementation: str | ForcedFamily | None
    pool: Pool | None = None
    # Whether the call stands in for lax's convolution, which then runs wherever no kernel does.
    replaces_lax: bool = False

    def linear(self) -> "Spec":
        return dataclasses.replace(self, activation=None, pool=None)

    def unpooled(self) -> "Spec":
        return dataclasses.replace(self, pool=None)

    def role_rank(self, role: str) -> int:
        """How many axes follow the batch axes."""
        if role in PER_CHANNEL:
            return 2
        extra = 0 if role in LABELS else 3 if role in ("kernel", "dkernel") else 2
        return self.window.rank + extra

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

    def result_shapes(self, arrays: Mapping[str, Shaped]) -> dict[str, Shape]:
        window, batch = self.spec.window, self.spec.batch_shape(arrays)
        ins, groups, outs = channels(arrays)
        kept = self.kept or (False,) * len(batch)
        summed = tuple(size if keep else 1 for size, keep in zip(batch, kept, strict=True))
        last = window if self.spec.pool is None else self.spec.pool.window
        shapes = {
            "y": (*batch, *last.out_shape, groups, outs),
            "winners": (*batch, *last.out_shape, groups, outs),
            "dz": (*batch, *window.out_shape, groups, outs),
            "dx": (*batch, *window.in_shape, groups, ins),
            "dkernel": (*summed, *window.shape, ins, groups, outs),
            "dbias": (*summed, groups, outs),
        }
        return {role: shapes[role] for role in self.results}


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


def result_dtype(role: str, arrays: Mapping[str, Shaped]) -> jnp.dtype:
    return jnp.dtype(jnp.uint8) if role == "winners" else value_dtype(arrays)


def is_quantized(arrays: Mapping[str, Shaped]) -> bool:
    return "scale" in arrays


def accumulator(dtype: jnp.dtype) -> jnp.dtype:
    if dtype == jnp.int8:
        return jnp.dtype(jnp.int32)
    return jnp.dtype(jnp.float64 if dtype == jnp.float64 else jnp.float32)


def spread_bias(spec: Spec, bias: jax.Array) -> jax.Array:
    """Gives a bias the spatial axes that it needs to broadcast against the output."""
    return jnp.expand_dims(bias, range(-2 - spec.window.rank, -2))


def zero_padding(spec: Spec, arrays: Arrays, y: jax.Array) -> jax.Array:
    """Zeroes the outputs whose label is the pad label."""
    if spec.pad_label is None:
        return y
    return jnp.where((arrays["out_regions"] != spec.pad_label)[..., None, None], y, 0)


def flatten_pixels(spec: Spec, values: jax.Array) -> jax.Array:
    """Merges the spatial axes of outputs, for a nonlinear step.

    Such a step's derivatives are sums of products, on which the CPU backend of jaxlib 0.10.2 and
    0.11.0 crashes from seven axes up (jax-ml/jax#39257). Merging channels would split a GPU fusion.
    """
    pixels = math.prod(spec.window.out_shape)
    return values.reshape(*spec.batch_of("y", values), pixels, *values.shape[-2:])


def activate(spec: Spec, arrays: Arrays, z: jax.Array) -> jax.Array:
    """The activation of ``z``, in at least float32, with exact zeros under the pad label."""
    y = zero_padding(spec, arrays, z.astype(accumulator(z.dtype)))
    if spec.activation is not None:
        activated = ACTIVATIONS[spec.activation](flatten_pixels(spec, y))
        y = zero_padding(spec, arrays, activated.reshape(y.shape))
    return y.astype(z.dtype)


def epilogue(spec: Spec, arrays: Arrays, z: jax.Array) -> jax.Array:
    """Bias, residual and activation, on sums in the accumulator's type."""
    if "bias" in arrays:
        z = z + spread_bias(spec, arrays["bias"].astype(z.dtype))
    if "residual" in arrays:
        z = z + arrays["residual"].astype(z.dtype)
    return activate(spec, arrays, z)
