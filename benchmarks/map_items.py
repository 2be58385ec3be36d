"""Times `map_items` against a loop of jitted calls, on pictures of different sizes.

The model is ResNet-50 in float32. Both times include tracing and compiling.
"""

import argparse
import itertools
import sys
import time
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jax_rrconv as rr
from benchmarks.packed import make_variables
from benchmarks.packed_inputs import picture_sizes
from benchmarks.packed_models import ResNet50


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.map_items", description=__doc__)
    parser.add_argument("--items", type=int, default=100)
    parser.add_argument("--blocks", type=int, default=sys.maxsize, help="caps each stage's depth")
    parser.add_argument("--shrink", type=int, default=1, help="divides every size and width")
    args = parser.parse_args()

    rng, sizes = np.random.default_rng(0), itertools.islice(picture_sizes(0), args.items)
    pictures = [rng.random((h // args.shrink, w // args.shrink, 3), np.float32) for h, w in sizes]
    model = ResNet50(jnp.float32, args.blocks, args.shrink)
    variables = make_variables(model, pictures[0])
    classify = lambda variables, picture: model.apply(variables, picture[None])[0]
    jitted = partial(jax.jit(classify), variables)
    loop = lambda: jax.device_get([jitted(picture) for picture in pictures])
    contenders = {
        "map_items": lambda: rr.map_items(partial(classify, variables), pictures, progress=False),
        "a loop of jitted calls": loop,
        "that loop again, with every size compiled": loop,
    }
    results = []
    for name, run in contenders.items():
        start = time.perf_counter()
        results.append(np.stack(run()))
        print(f"{name}: {time.perf_counter() - start:.1f} s", flush=True)
    error = np.abs(results[0] - results[1]).max() / np.abs(results[1]).max()
    print(f"The logits differ by {error:.1e} of the largest.")


if __name__ == "__main__":
    main()
