"""Between the caller's axis order and the channels-last order of the primitives."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_rrconv._src.arguments.geometry import IntsLike, parse_kernel_size
from jax_rrconv._src.arguments.labels import Labels
from jax_rrconv._src.core.spec import Shape

DimensionNumbers = lax.ConvDimensionNumbers | Sequence[str] | None


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where the caller keeps each axis."""

    x: tuple[int, ...]  # (*batch, *spatial, channels)
    kernel: tuple[int, ...]  # (*window, in_per_group, out_channels)
    y: tuple[int, ...]  # (*batch, *spatial, channels)

    @property
    def rank(self) -> int:
        return len(self.kernel) - 2

    @property
    def is_channels_first(self) -> bool:
        return self.x == self.y == (0, *range(2, self.rank + 2), 1)

    def caller_shape(self, y_shape: Shape) -> Shape:
        return tuple(y_shape[axis] for axis in np.argsort(self.y))

    def to_caller(self, y: jax.Array) -> jax.Array:
        return jnp.transpose(y, np.argsort(self.y).tolist())

    def caller_spatial(self, role: str, spatial: Shape) -> Shape:
        """The spatial sizes of ``"x"`` or ``"y"`` in the order that the caller keeps them."""
        return tuple(spatial[axis] for axis in self._spatial_order(role))

    def _spatial_order(self, role: str) -> np.ndarray:
        return np.argsort((self.x if role == "x" else self.y)[-1 - self.rank : -1])

    def arrange_labels(
        self, name: str, labels: Labels, batch: Shape, spatial: Shape, of_inputs: bool = False
    ) -> Labels:
        """Checks labels, which follow the spatial order of their values, and adds batch axes."""
        role, of = ("x", "x") if of_inputs or name == "regions" else ("y", "the output")
        order, wanted = self._spatial_order(role), self.caller_spatial(role, spatial)
        leading = labels.shape[: -self.rank] or (1,) * len(batch)
        if (
            labels.shape[-self.rank :] != wanted
            or len(leading) != len(batch)
            or any(size not in (1, full) for size, full in zip(leading, batch, strict=True))
        ):
            shared = f", or {wanted} to share them across the batch" if batch else ""
            raise ValueError(
                f"{name} has shape {labels.shape}; pass one entry per position of {of}, with no "
                f"channel axis: {batch + wanted}{shared}."
            )
        labels = labels.reshape(leading + wanted)
        return labels.transpose((*range(len(batch)), *(len(batch) + np.argsort(order)).tolist()))

    def labels_to_caller(self, labels: jax.Array) -> jax.Array:
        """Gives labels of the outputs the spatial order that the caller's result has."""
        batch_rank = labels.ndim - self.rank
        return labels.transpose(
            (*range(batch_rank), *(batch_rank + self._spatial_order("y")).tolist())
        )

    def arrange_validity(self, mask: Labels, x: Shape) -> jax.Array:
        """Checks a mask of the inputs, and makes it broadcast against x as primitives take it."""
        batch, spatial, channels = x[: -2 - self.rank], x[-2 - self.rank : -2], x[-2] * x[-1]
        if mask.ndim != len(self.x):
            try:
                pixels = self.arrange_labels("mask", mask, batch, spatial, of_inputs=True)
            except ValueError as error:
                raise ValueError(
                    f"{error} For a mask by channel, give it every axis of x."
                ) from None
            return jnp.asarray(pixels)[..., None, None]
        ordered = jnp.transpose(mask, self.x)
        *leading, width = ordered.shape[: len(batch)] + ordered.shape[-1:]
        is_shared = all(size in (1, full) for size, full in zip(leading, batch, strict=True))
        if not is_shared or ordered.shape[len(batch) : -1] != spatial or width not in (1, channels):
            wanted = tuple((*batch, *spatial, channels)[axis] for axis in np.argsort(self.x))
            raise ValueError(
                f"mask has shape {mask.shape}. With every axis of x it must have the shape of x, "
                f"{wanted}, except that it may have one channel, or be shared along batch axes."
            )
        return ordered.reshape(*ordered.shape[:-1], *((1, 1) if width == 1 else x[-2:]))


def parse_pool_layout(
    x: Shape, pool_window: IntsLike, dimension_numbers: DimensionNumbers
) -> Layout:
    """As for a convolution. A window that is an int leaves x one batch axis."""
    rank = len(x) - 2 if np.ndim(pool_window) == 0 else len(parse_kernel_size(pool_window))
    if not 1 <= rank <= 3 or len(x) <= rank:
        raise ValueError(
            f"x has shape {x}, which does not fit pool_window={pool_window!r}. It needs (*batch, "
            "*spatial, channels) with 1 to 3 spatial axes, and one batch axis if the window is an "
            "int."
        )
    return parse_layout(x, (1,) * (rank + 2), dimension_numbers)


def parse_layout(x: Shape, kernel: Shape, dimension_numbers: DimensionNumbers) -> Layout:
    if not 3 <= len(kernel) <= 5:
        raise ValueError(
            f"kernel has shape {kernel}; it needs 1 to 3 window axes and 2 channel axes, by "
            "default (*window, in_channels // feature_group_count, out_channels)."
        )
    if dimension_numbers is None:
        if len(x) < len(kernel) - 1:
            raise ValueError(
                f"x has shape {x}, but a kernel of shape {kernel} needs "
                f"(*batch, *spatial, channels) with {len(kernel) - 2} spatial axes."
            )
        return Layout(tuple(range(len(x))), tuple(range(len(kernel))), tuple(range(len(x))))

    problem = f"dimension_numbers={dimension_numbers!r} does not fit x {x} and kernel {kernel}"
    try:
        specs = lax.conv_dimension_numbers(x, kernel, dimension_numbers)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{problem}: {error}") from None
    if len(x) != len(kernel) or any(sorted(spec) != list(range(len(x))) for spec in specs):
        raise ValueError(f"{problem}: each of its three parts must name every axis once.")
    lhs, rhs, out = specs
    return Layout(
        (lhs[0], *lhs[2:], lhs[1]), (*rhs[2:], rhs[1], rhs[0]), (out[0], *out[2:], out[1])
    )
