"""The operation in float64 NumPy, one output at a time. It shares no code with the package."""

import itertools

import numpy as np
from scipy.special import ndtr

ACTIVATIONS = {
    None: lambda v: v,
    "relu": lambda v: np.maximum(v, 0),
    "relu6": lambda v: np.clip(v, 0, 6),
    "sigmoid": lambda v: 0.5 + 0.5 * np.tanh(v / 2),
    "hard_swish": lambda v: v * np.clip(v + 3, 0, 6) / 6,
    "silu": lambda v: v * (0.5 + 0.5 * np.tanh(v / 2)),
    "gelu": lambda v: 0.5 * v * (1 + np.tanh(np.sqrt(2 / np.pi) * (v + 0.044715 * v**3))),
    "gelu_exact": lambda v: v * ndtr(v),
}


def _pads(padding, axis, size, extent, stride):
    if not isinstance(padding, str):
        entry = padding if isinstance(padding, int) else padding[axis]
        return (entry, entry) if isinstance(entry, int) else entry
    total = max((-(-size // stride) - 1) * stride + extent - size, 0)
    return {
        "SAME": (total // 2, total - total // 2),
        "SAME_LOWER": (total - total // 2, total // 2),
        "VALID": (0, 0),
        "CAUSAL": (extent - 1, 0),
        "CIRCULAR": ((extent - 1) // 2, extent // 2),
        "REFLECT": ((extent - 1) // 2, extent // 2),
    }[padding]


def _source(i, size, padding):
    if padding == "CIRCULAR":
        return i % size
    if padding == "REFLECT":
        i %= max(2 * size - 2, 1)
        return min(i, 2 * size - 2 - i)
    return i if 0 <= i < size else None


class Reference:
    """Channels-last arrays with one batch axis."""

    def __init__(self, spatial, window, strides=1, padding="SAME", kernel_dilation=1):
        self.reads, self.centres = [], []
        per_axis = lambda value: np.broadcast_to(value, len(window)).tolist()
        axes = zip(spatial, window, per_axis(strides), per_axis(kernel_dilation), strict=True)
        for axis, (size, taps, stride, dilation) in enumerate(axes):
            extent = (taps - 1) * dilation + 1
            low, high = _pads(padding, axis, size, extent, stride)
            starts = range(0, size + low + high - extent + 1, stride)
            sources = [
                [_source(s + k * dilation - low, size, padding) for k in range(taps)]
                for s in starts
            ]
            self.reads.append(
                [[(k, i) for k, i in enumerate(row) if i is not None] for row in sources]
            )
            self.centres.append(
                [min(max(s + (extent - 1 - low - high) // 2, 0), size - 1) for s in starts]
            )
        self.out_shape = tuple(map(len, self.reads))

    def propagate(self, regions):
        return regions[(..., *np.ix_(*self.centres))]

    def _windows(self, batch, regions, out_regions, pad_label):
        """Yields an output's index, and the indices of the taps and inputs that count for it."""
        if regions is not None and out_regions is None:
            out_regions = self.propagate(regions)
        for position in itertools.product(*map(range, self.out_shape)):
            pairs = [
                np.array(axis[o], int).reshape(-1, 2)
                for axis, o in zip(self.reads, position, strict=True)
            ]
            taps, inputs = (
                [grid.ravel() for grid in np.meshgrid(*(p[:, j] for p in pairs), indexing="ij")]
                for j in (0, 1)
            )
            for n in range(batch):
                keep = slice(None)
                if regions is not None:
                    label = int(out_regions[(n, *position)])
                    keep = np.array(
                        [v == label != pad_label for v in regions[(n, *inputs)].tolist()], bool
                    )
                yield (n, *position), tuple(t[keep] for t in taps), (n, *(i[keep] for i in inputs))

    def products(self, x, kernel, dy=None, regions=None, out_regions=None, pad_label=None):
        """The convolution, and the gradients of sum(dy * y) in x and the kernel."""
        groups = x.shape[-1] // kernel.shape[-2]
        y = np.zeros((len(x), *self.out_shape, kernel.shape[-1]))
        split = lambda a: np.asarray(a, np.float64).reshape(
            *a.shape[:-1], groups, a.shape[-1] // groups
        )
        xs, ws, dys = split(x), split(kernel), split(np.zeros_like(y) if dy is None else dy)
        dx, dw = np.zeros_like(xs), np.zeros_like(ws)
        for out, taps, inputs in self._windows(len(x), regions, out_regions, pad_label):
            y[out] = np.einsum("tgi,tigo->go", xs[inputs], ws[taps]).ravel()
            if dy is not None:
                np.add.at(dx, inputs, np.einsum("go,tigo->tgi", dys[out], ws[taps]))
                dw[taps] += np.einsum("tgi,go->tigo", xs[inputs], dys[out])
        return y, dx.reshape(x.shape), dw.reshape(kernel.shape)


def slope(activation, v):
    step = 1e-6
    return (ACTIVATIONS[activation](v + step) - ACTIVATIONS[activation](v - step)) / (2 * step)


def pool(z, dy, kind, window, strides=None, padding="VALID"):
    """The pool of ``z``, and the gradient of sum(dy * y) in it. ``dy`` may be None."""
    window = np.broadcast_to(window, z.ndim - 2).tolist()
    windows = Reference(z.shape[1:-1], window, strides or window, padding)
    y, dz = np.zeros((len(z), *windows.out_shape, z.shape[-1])), np.zeros(z.shape)
    dy = np.zeros_like(y) if dy is None else np.float64(dy)
    for out, _, (n, *inputs) in windows._windows(len(z), None, None, None):
        values = z[(n, *inputs)]
        if kind == "avg":
            y[out] = values.sum(0) / np.prod(window)
            dz[(n, *inputs)] += dy[out] / np.prod(window)
        else:
            y[out] = values.max(0, initial=-np.inf)
            if len(values):
                first = values.argmax(0)
                dz[(n, *(i[first] for i in inputs), np.arange(z.shape[-1]))] += dy[out]
    return y, dz


def requantize(sums, activation, x_scale, kernel_scale, out_scale):
    """The int8 rule, in NumPy's correctly rounded float32 arithmetic."""
    real = sums.astype(np.float32) * (np.float32(x_scale) * np.float32(kernel_scale))
    units = np.float64(np.float32(ACTIVATIONS[activation](real)) / np.float32(out_scale))
    return np.clip(np.trunc(units + np.copysign(0.5, units)), -128, 127).astype(np.int8)
