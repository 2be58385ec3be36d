"""The geometry of a convolution that runs a chunk at a time along its first spatial axis."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jax_rrconv._src.arguments.checks import parse_flag
from jax_rrconv._src.arguments.geometry import IntsLike, PaddingLike, parse_window, per_axis
from jax_rrconv._src.arguments.labels import propagate
from jax_rrconv._src.arguments.padding import PaddingMode, with_modes
from jax_rrconv._src.arguments.transposed import parse_transposed_window
from jax_rrconv._src.core.spec import Shape
from jax_rrconv._src.core.window import Pairs, Window


@dataclasses.dataclass(frozen=True)
class Stream:
    """A *frame* is one position along time, with all of any other spatial axes."""

    # That of the one call, on the shortest chunk. If transposed, it runs from the result to x.
    window: Window
    transposed: bool
    repeats_first_frame: bool

    @property
    def history(self) -> int:
        """The frames before a chunk that its outputs read."""
        w = self.window
        return (w.extent[0] - 1) // w.strides[0] if self.transposed else max(w.padding[0][0], 0)

    @property
    def frames_in(self) -> int:
        """Those of the shortest chunk. Every other is a multiple of it."""
        return 1 if self.transposed else self.window.strides[0]

    @property
    def frames_out(self) -> int:
        return self.window.strides[0] if self.transposed else 1

    @property
    def padding_mode(self) -> tuple[str, ...]:
        """Along time the state stands in for the padding."""
        return "zeros", *map(self.window.mode, range(1, self.window.rank))

    def out_shape(self, length: int) -> Shape:
        if length % self.frames_in:
            raise ValueError(
                f"x has {length} frames, which must be a multiple of the stride, {self.frames_in}."
            )
        frame = (self.window.in_shape if self.transposed else self.window.out_shape)[1:]
        return length // self.frames_in * self.frames_out, *frame

    def padding(self, length: int) -> Pairs:
        """With this, the history and a chunk together give just that chunk's outputs."""
        w, stride = self.window, self.window.strides[0]
        if self.transposed:
            return (w.extent[0] - 1 - self.history * stride, stride - 1), *w.transposed_padding[1:]
        (low, high), *others = w.padding
        return (min(low, 0) if length else 0, high), *others

    def out_labels(self, labels: jax.Array) -> jax.Array:
        """As the one call propagates them. If transposed, an output has its frame's."""
        shape = labels.shape[-self.window.rank :]
        if not self.transposed:
            return jnp.asarray(propagate(labels, dataclasses.replace(self.window, in_shape=shape)))
        for axis, count in enumerate(self.out_shape(shape[0]), -len(shape)):
            nearest = (2 * np.arange(count) + 1) * shape[axis] // (2 * max(count, 1))
            labels = jnp.take(labels, nearest, axis, mode="clip")
        return labels


def parse_stream(
    frame: Sequence[int],
    shape: Sequence[int],
    strides: IntsLike | None,
    padding: PaddingLike | None,
    padding_mode: PaddingMode,
    kernel_dilation: IntsLike | None,
    transpose: bool,
    transpose_kernel: bool = False,
) -> Stream:
    transposed = parse_flag("transpose", transpose)
    if parse_flag("transpose_kernel", transpose_kernel) and not transposed:
        raise ValueError("transpose_kernel=True needs transpose=True.")
    plain = parse_window((1, *frame), shape, strides, "VALID", kernel_dilation)
    extent, stride = plain.extent[0], plain.strides[0]
    geometry = shape, strides, "SAME" if padding is None else padding, kernel_dilation
    if transposed:
        window = parse_transposed_window((1, *frame), *geometry, transpose_kernel)
    else:
        window = parse_window((stride, *frame), *geometry)
    if padding is None:
        pair = (0, extent - stride) if transposed else (extent - stride, 0)
        window = dataclasses.replace(window, padding=(pair, *window.padding[1:]))

    if isinstance(padding_mode, str):
        padding_mode = [padding_mode] + ["zeros"] * len(frame)
    window = with_modes(window, padding or 0, padding_mode)
    mode = per_axis("padding_mode", padding_mode, window.rank, "string")[0]
    if not {mode, window.mode(0)} <= {"zeros", "edge"}:
        raise ValueError(
            f"padding={padding!r} and padding_mode={padding_mode!r} copy later frames before a "
            "stream's first. Along time it can have only 'zeros' or 'edge'."
        )
    low, high = window.padding[0]
    if transposed and not (low == 0 and high <= extent - stride):
        raise ValueError(
            f"padding={padding!r} cannot stream, since the result does not begin with all of the "
            f"first frame's outputs. Along time it needs 'VALID' or {(extent - 1, stride - 1)}."
        )
    if not transposed and not (extent - stride <= low <= low + high < extent):
        raise ValueError(
            f"padding={padding!r} cannot stream, which takes one output for each stride that reads "
            f"no later frame. Along time it needs 'CAUSAL' or {(extent - stride, 0)}."
        )
    return Stream(window, transposed, mode == "edge")
