"""The geometry of a sliding window."""

import dataclasses
import math
import operator

Pairs = tuple[tuple[int, int], ...]


@dataclasses.dataclass(frozen=True)
class Window:
    """On each axis, tap ``k`` of output ``o`` reads input ``o * stride + k * dilation - low``."""

    in_shape: tuple[int, ...]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: Pairs
    # What lies in the padding of each axis. It is empty if no padding holds copies.
    modes: tuple[str, ...] = ()

    def mode(self, axis: int) -> str:
        return self.modes[axis] if self.modes else "zeros"

    def lines_up(self, axis: int) -> bool:
        """Whether equal parts of the input give equal parts of the output, given their halos."""
        return 0 < self.in_shape[axis] == self.out_shape[axis] * self.strides[axis]

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def taps(self) -> int:
        return math.prod(self.shape)

    @property
    def extent(self) -> tuple[int, ...]:
        """The window's size after dilation."""
        return tuple((k - 1) * d + 1 for k, d in zip(self.shape, self.dilation, strict=True))

    @property
    def transposed_padding(self) -> Pairs:
        """That of the convolution which runs the other way, through the flipped kernel."""
        axes = zip(self.extent, self.padding, strict=True)
        return tuple((extent - 1 - low, extent - 1 - high) for extent, (low, high) in axes)

    @property
    def keeps_size(self) -> bool:
        return self.in_shape == self.out_shape and max(self.strides) == 1

    @property
    def always_reaches_input(self) -> bool:
        """Whether no window lies wholly in the padding."""
        axes = zip(self.in_shape, self.out_shape, self.extent, self.strides, strict=True)
        return all(
            size > 0 and low < extent and (count - 1) * stride - low < size
            for (size, count, extent, stride), (low, _) in zip(axes, self.padding, strict=True)
        )

    @property
    def padded_shape(self) -> tuple[int, ...]:
        return tuple(n + sum(pair) for n, pair in zip(self.in_shape, self.padding, strict=True))

    @property
    def out_shape(self) -> tuple[int, ...]:
        axes = zip(self.padded_shape, self.extent, self.strides, strict=True)
        return tuple(max((size - extent) // stride + 1, 0) for size, extent, stride in axes)


@dataclasses.dataclass(frozen=True)
class Pool:
    kind: str  # "max" or "avg"
    window: Window  # over the convolution's output

    @property
    def overlaps(self) -> bool:
        return any(map(operator.gt, self.window.shape, self.window.strides))

    def stays_in_shards(self, axis: int) -> bool:
        """Whether equal parts of the result need no halo along the axis."""
        w = self.window
        return w.lines_up(axis) and w.padding[axis][0] == 0 and w.shape[axis] <= w.strides[axis]
