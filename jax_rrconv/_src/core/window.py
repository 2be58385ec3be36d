"""The geometry of a sliding window."""

import dataclasses
import math

Pairs = tuple[tuple[int, int], ...]


@dataclasses.dataclass(frozen=True)
class Window:
    """On each axis, tap ``k`` of output ``o`` reads input ``o * stride + k * dilation - low``."""

    in_shape: tuple[int, ...]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: Pairs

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
