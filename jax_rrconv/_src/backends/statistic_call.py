"""The custom calls of statistics within regions. docs/formats.md describes their format."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_rrconv._src.backends import native
from jax_rrconv._src.backends.custom_call import invoke, own_buffer
from jax_rrconv._src.core.padding import MeshAxes
from jax_rrconv._src.core.region_norm import BY_CHANNEL, differentiable
from jax_rrconv._src.core.spec import Arrays, Shape, Shaped, accumulator, forced_name
from jax_rrconv._src.core.statistics import Statistic

_BY_POSITION = ("x", "residual", "dy", "y", "dx", "dresidual")
_MAPS = ("broadcast", "normalize", "input_grad")


@dataclasses.dataclass(frozen=True)
class Steps:
    """The passes over its arrays that a call takes on a device, each of which is a custom call."""

    op: Statistic
    names: tuple[str, ...]
    arrays: Mapping[str, Shaped]
    device: native.Device

    @property
    def sizes(self) -> Shape:
        """Rows, positions, channels, regions and groups."""
        op, regions, arrays = self.op, self.arrays["regions"], self.arrays
        channels = (
            arrays["x"].shape[op.channel_axis] if "x" in arrays else arrays["values"].shape[-1]
        )
        rows, positions = math.prod(op.batch_of(regions)), math.prod(regions.shape[-op.rank :])
        return rows, positions, channels, op.count, channels // op.group_channels

    def _offer(self, step: str) -> tuple[str, int]:
        described = step, self.op.dtype.name, self.op.channels_first, *self.sizes
        cannot, scratch_bytes = self.device.kernels.offer_statistic(described)
        return cannot, scratch_bytes

    def _sorts(self, step: str) -> bool:
        is_on_gpu = self.device.platform == "cuda" and step not in _MAPS
        return is_on_gpu and self.op.count > self.device.kernels.MOST_UNSORTED_REGIONS

    def limit(self) -> str:
        """Why the kernels cannot run the call, if that is so."""
        if max(self.sizes) >= 2**30:
            return "takes fewer than 2^30 rows, positions and channels"
        return max(self._offer(step)[0] for step in self.names)

    def scratch_bytes(self) -> int:
        return max(self._offer(step)[1] for step in self.names)

    def work(self, kernel: str) -> native.Work:
        (rows, positions, channels, regions, _), op = self.sizes, self.op
        values, read = rows * positions * channels, sum(r in self.arrays for r in _BY_POSITION)
        passes = sum(1 if step == "moments" else read + (step in _MAPS) for step in self.names)
        counts = {
            "start": len(self.names),
            "bytes": values * op.dtype.itemsize * passes,
            "values": values * len(self.names),
            "pixels": rows * positions * len(self.names),
            "table": rows * regions * channels,
            "sorted": rows * positions * self._sorts(self.names[0]),
        }
        traits = {
            "norm": len(self.names) > 1,
            "half": op.dtype.itemsize == 2,
            "planes": op.channels_first,
            "unaligned": channels % 4 != 0,
        }
        kind = "gather" if "values" in self.arrays else "sums"
        return native.Work(f"{kernel} {kind}", counts, traits)

    def _type(self, role: str) -> jax.ShapeDtypeStruct:
        """As the kernels have an array. Scale and bias may also have a single row."""
        (rows, positions, channels, regions, groups), op = self.sizes, self.op
        if role in _BY_POSITION:
            inner = (channels, positions) if op.channels_first else (positions, channels)
            return jax.ShapeDtypeStruct((rows, *inner), op.dtype)
        if role in ("regions", "sizes"):
            return jax.ShapeDtypeStruct((rows, regions if role == "sizes" else positions), "int32")
        inner_shapes = {"moments": (groups, 4), "gradient_means": (groups, 2)}
        shape = (rows, regions, *inner_shapes.get(role, (channels,)))
        return jax.ShapeDtypeStruct(shape, accumulator(op.dtype))

    def _call(self, step: str, arrays: Arrays, *results: str) -> list[jax.Array]:
        op, is_cuda = self.op, self.device.platform == "cuda"
        aligned = lambda role, a: (
            own_buffer(a) if is_cuda and role in (*_BY_POSITION, "moments") else a
        )
        shape = lambda role: (-1, self.sizes[2]) if role in BY_CHANNEL else self._type(role).shape
        operands = {role: aligned(role, a.reshape(shape(role))) for role, a in arrays.items()}
        if self._sorts(step):
            operands["regions"], operands["order"] = _sorted(operands["regions"], op.count)
        types = {role: self._type(role) for role in results}
        options: dict[str, Any] = {"step": step, "channels_first": op.channels_first}
        options["family"] = forced_name(op.implementation)
        if len(self.names) > 1:
            options |= {
                "center": op.center,
                "epsilon": np.float64(op.epsilon),
                "activation": op.activation or "",
            }
        outputs = invoke(native.STATISTIC_TARGET, operands, types, self._offer(step)[1], **options)
        return [aligned(role, output) for role, output in outputs.items()]

    def run(self, arrays: Arrays, space: MeshAxes = ()) -> list[jax.Array]:
        """With the rows as one axis. ``space`` has the mesh axes that split a norm's positions."""
        first = self.names[0]
        if first == "moments":
            (moments,) = self._call(first, {r: arrays[r] for r in ("x", "regions")}, "moments")
            moments = _merged(moments, space) if space else moments
            return [*self._call("normalize", {**arrays, "moments": moments}, "y"), moments]
        if first == "gradient_means":
            gradients = [f"d{role}" for role in differentiable(arrays)]
            whole = [role for role in gradients if role in _BY_POSITION]
            means, *by_region = self._call(first, arrays, first, *gradients[len(whole) :])
            summed = {**arrays, first: lax.psum(means, space) if space else means}
            return [*self._call("input_grad", summed, *whole), *(g.sum(1) for g in by_region)]
        return self._call(first, arrays, *(("y",) if first == "broadcast" else ("values", "sizes")))


def _sorted(labels: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """Each row's labels in order, with no region last, and their positions.

    XLA has a radix sort for one long list of unsigned keys, and shares it between calls.
    """
    row, position = (lax.broadcasted_iota("uint32", labels.shape, axis) for axis in (0, 1))
    keys = row * (count + 1) + jnp.minimum(labels.astype("uint32"), count)
    keys, order = (
        a.reshape(labels.shape) for a in lax.sort_key_val(keys.ravel(), position.ravel())
    )
    return (keys - row * (count + 1)).astype("int32"), order.astype("int32")


def _merged(moments: jax.Array, space: MeshAxes) -> jax.Array:
    """Those of whole regions, from each shard's. Only differences from the mean are squared."""
    pivot, offset, variance, count = jnp.unstack(moments, axis=-1)
    total, weighted = lax.psum((count, count * pivot), space)
    share, joint_pivot = count / jnp.maximum(total, 1), weighted / jnp.maximum(total, 1)
    distance = jnp.where(count > 0, pivot - joint_pivot + offset, 0)
    offset = lax.psum(share * distance, space)
    variance = lax.psum(share * (variance + (distance - offset) ** 2), space)
    return jnp.stack([joint_pivot, offset, variance, total], -1)
