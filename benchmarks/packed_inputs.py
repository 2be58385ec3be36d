"""Streams of pictures and clips of different sizes, and how well and how fast they are packed.

python -m benchmarks.packed_inputs
"""

import dataclasses
import itertools
import time
from collections.abc import Callable, Iterator

import numpy as np

import jax_rrconv as rr

Size = tuple[int, ...]


def picture_sizes(seed: int) -> Iterator[Size]:
    """Mean sides are log-uniform from 256 to 640, and aspect ratios up to 1.43."""
    rng = np.random.default_rng(seed)
    while True:
        side, stretch = 256 * 2.5 ** rng.uniform(), 1.43 ** rng.uniform(-0.5, 0.5)
        yield round(side * stretch), round(side / stretch)


def clip_sizes(seed: int) -> Iterator[Size]:
    """Lengths are log-normal about 8 seconds at 16 kHz, and from 1 to 30."""
    rng = np.random.default_rng(seed)
    while True:
        yield (round(16_000 * np.clip(rng.lognormal(np.log(8), 0.6), 1, 30)),)


@dataclasses.dataclass(frozen=True)
class Inputs:
    sizes: Callable[[int], Iterator[Size]]
    channels: int
    row: Size  # of the canvas
    align: int
    padded: Size  # holds any one item


INPUTS = {
    "pictures": Inputs(picture_sizes, 3, (1152, 1152), 32, (768, 768)),
    "clips": Inputs(clip_sizes, 1, (640_000,), 320, (480_000,)),
}


def time_packing(inputs: Inputs, rows: int, dtype: str, channels: int) -> tuple[float, ...]:
    """The share of the rows that is filled, and the items and seconds of a batch, once steady."""
    source = np.ones((*inputs.padded, channels), dtype)
    items = (source[*map(slice, size)] for size in inputs.sizes(0))
    batches = rr.pack_batches(items, (rows, *inputs.row), max_items=64, align=inputs.align)
    figures = []
    for _ in range(150):
        start = time.perf_counter()
        packed, _ = next(batches)
        seconds = time.perf_counter() - start
        figures.append(((packed.regions >= 0).mean(), packed.valid.sum(), seconds))
    fills, counts, times = zip(*itertools.islice(figures, 50, None), strict=True)
    return float(np.mean(fills)), float(np.mean(counts)), float(np.median(times))


def main() -> None:
    for name, rows, dtype in ("pictures", 5, "uint8"), ("pictures", 5, "f4"), ("clips", 8, "f4"):
        inputs = INPUTS[name]
        fill, count, seconds = time_packing(inputs, rows, dtype, inputs.channels)
        print(
            f"{np.dtype(dtype)} {name} on {rows} rows: {fill:.1%} full, {count:.0f} items and "
            f"{seconds * 1e3:.1f} ms a batch"
        )


if __name__ == "__main__":
    main()
