"""Times causal_conv1d_update beside plain JAX, as one layer among many in one program.

Each layer has silu, a window of 4 and its own donated pool.
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_rrconv as rr
from benchmarks.timing import measure

WINDOW = 4
# Requests, the tokens of each, and channels.
ROWS = {
    "decode-1": (1, 1, 8192),
    "decode-64": (64, 1, 8192),
    "decode-256": (256, 1, 8192),
    "prefill": (64, 512, 2048),
}
HEAD = 128
KEYWORDS = ("split", "l2_norm", "token_kernel", "kernel_dilation", "parents")
Layer = Callable[..., tuple[jax.Array, jax.Array]]


def ours(
    pool: jax.Array, x: jax.Array, kernel: jax.Array, slots: jax.Array, **options: Any
) -> tuple[jax.Array, jax.Array]:
    ends = None if len(x) == len(slots) else np.arange(0, len(x) + 1, len(x) // len(slots))
    return rr.causal_conv1d_update(pool, x, kernel, slots, ends, activation="silu", **options)


def options_for(keyword: str, requests: int, length: int, x: jax.Array) -> dict[str, Any]:
    """One of KEYWORDS, with a usual value. The drafts are binary trees."""
    channels, parents = x.shape[-1], (np.arange(length) - 1) // 2
    firsts = np.arange(requests)[:, None] * length
    values = {
        "split": (channels // 4, channels // 4, channels // 2),
        "l2_norm": HEAD,
        "token_kernel": x[:, : WINDOW * channels // HEAD].reshape(len(x), WINDOW, -1),
        "kernel_dilation": 3,
        "parents": jnp.asarray(np.where(parents < 0, -1, firsts + parents).ravel()),
    }
    return {keyword: values[keyword]} if keyword else {}


def plain(
    pool: jax.Array, x: jax.Array, kernel: jax.Array, slots: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """It takes only requests of equal length, and no filler."""
    length = len(x) // len(slots)
    joined = jnp.concatenate([pool[slots], x.reshape(len(slots), length, -1)], 1)
    z = sum(joined[:, k : k + length].astype(jnp.float32) * kernel[k] for k in range(WINDOW))
    return jax.nn.silu(z).astype(x.dtype).reshape(x.shape), pool.at[slots].set(joined[:, length:])


CONTENDERS: dict[str, Layer] = {
    "ours": ours,
    "xla": partial(ours, implementation="xla"),
    "plain": plain,
}


def time_layer(
    layer: Layer, row: str, args: argparse.Namespace, keyword: str = ""
) -> tuple[float, np.ndarray]:
    """Microseconds, and the first layer's outputs in the second step."""
    (requests, length, channels), keys = ROWS[row], jax.random.split(jax.random.key(0), 3)
    x = jax.random.normal(keys[0], (requests * length, channels), args.dtype)
    kernel = jax.random.normal(keys[1], (WINDOW, channels), args.dtype) / 2
    slots = jax.random.permutation(keys[2], args.slots)[:requests]
    options = options_for(keyword, requests, length, x)
    arrays = {name: value for name, value in options.items() if isinstance(value, jax.Array)}
    history = (WINDOW - 1) * options.get("kernel_dilation", 1)
    pools = [jnp.zeros((args.slots, history, channels), args.dtype) for _ in range(args.layers)]

    @jax.jit(donate_argnums=0)
    def model(pools: list[jax.Array], arrays: Any, x: jax.Array, *rest: jax.Array) -> Any:
        outputs, pools = [], list(pools)
        for i, pool in enumerate(pools):
            y, pools[i] = layer(pool, x, *rest, **options | arrays)
            # In a model, other layers would stand between these and keep XLA from fusing them.
            y, x = jax.lax.optimization_barrier((y, x if keyword == "split" else y))
            outputs.append(y)
        return pools, [outputs[0], outputs[-1]]

    def step() -> list[jax.Array]:
        pools[:], outputs = model(pools, arrays, x, kernel, slots)
        return outputs

    step()
    y = np.hstack(jax.tree.leaves(step()[0])).astype(np.float32)
    return measure(step).microseconds / args.layers, y


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.serving", description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--slots", type=int, default=1024)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--keywords", action="store_true", help="times ours with each keyword too")
    args = parser.parse_args()
    keywords = KEYWORDS * args.keywords

    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}; microseconds a layer\n")
    titles = ["row", *CONTENDERS, *keywords]
    print(f"| {' | '.join(titles)} |\n|{'---|' * len(titles)}")
    for row in args.rows:
        results = [time_layer(layer, row, args) for layer in CONTENDERS.values()]
        for _, y in results:
            np.testing.assert_allclose(y, results[-1][1], rtol=0.02, atol=0.02)
        results += [time_layer(ours, row, args, keyword) for keyword in keywords]
        print(f"| {row} | {' | '.join(f'{time:.1f}' for time, _ in results)} |", flush=True)


if __name__ == "__main__":
    main()
