"""Times causal_conv1d_update beside plain JAX, as one layer among many in one program.

Each layer has silu, a window of 4 and its own donated pool.
"""

import argparse
from collections.abc import Callable
from functools import partial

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
Layer = Callable[..., tuple[jax.Array, jax.Array]]


def ours(
    pool: jax.Array, x: jax.Array, kernel: jax.Array, slots: jax.Array, implementation: str | None
) -> tuple[jax.Array, jax.Array]:
    ends = None if len(x) == len(slots) else np.arange(0, len(x) + 1, len(x) // len(slots))
    return rr.causal_conv1d_update(
        pool, x, kernel, slots, ends, activation="silu", implementation=implementation
    )


def plain(
    pool: jax.Array, x: jax.Array, kernel: jax.Array, slots: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """It takes only requests of equal length, and no filler."""
    length = len(x) // len(slots)
    joined = jnp.concatenate([pool[slots], x.reshape(len(slots), length, -1)], 1)
    z = sum(joined[:, k : k + length].astype(jnp.float32) * kernel[k] for k in range(WINDOW))
    return jax.nn.silu(z).astype(x.dtype).reshape(x.shape), pool.at[slots].set(joined[:, length:])


CONTENDERS: dict[str, Layer] = {
    "ours": partial(ours, implementation=None),
    "xla": partial(ours, implementation="xla"),
    "plain": plain,
}


def time_layer(layer: Layer, row: str, args: argparse.Namespace) -> tuple[float, np.ndarray]:
    """Microseconds, and the first layer's outputs in the second step."""
    (requests, length, channels), keys = ROWS[row], jax.random.split(jax.random.key(0), 3)
    x = jax.random.normal(keys[0], (requests * length, channels), args.dtype)
    kernel = jax.random.normal(keys[1], (WINDOW, channels), args.dtype) / 2
    slots = jax.random.permutation(keys[2], args.slots)[:requests]
    pools = [jnp.zeros((args.slots, WINDOW - 1, channels), args.dtype) for _ in range(args.layers)]

    @jax.jit(donate_argnums=0)
    def model(pools: list[jax.Array], *operands: jax.Array) -> tuple[list[jax.Array], ...]:
        outputs, pools = [operands[0]], list(pools)
        for i, pool in enumerate(pools):
            # In a model, other layers would stand between these and keep XLA from fusing them.
            y, pools[i] = layer(pool, jax.lax.optimization_barrier(outputs[-1]), *operands[1:])
            outputs.append(y)
        return pools, [outputs[1], outputs[-1]]

    def step() -> list[jax.Array]:
        pools[:], outputs = model(pools, x, kernel, slots)
        return outputs

    step()
    y = np.asarray(step()[0], np.float32)
    return measure(step).microseconds / args.layers, y


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.serving", description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--slots", type=int, default=1024)
    parser.add_argument("--dtype", default="bfloat16")
    args = parser.parse_args()

    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}; microseconds a layer\n")
    print(f"| row | {' | '.join(CONTENDERS)} |\n|{'---|' * (1 + len(CONTENDERS))}")
    for row in args.rows:
        results = [time_layer(layer, row, args) for layer in CONTENDERS.values()]
        for _, y in results:
            np.testing.assert_allclose(y, results[-1][1], rtol=0.02, atol=0.02)
        print(f"| {row} | {' | '.join(f'{time:.1f}' for time, _ in results)} |", flush=True)


if __name__ == "__main__":
    main()
