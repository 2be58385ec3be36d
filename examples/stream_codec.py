"""Trains a small causal codec, and streams sound through it 8 milliseconds at a time.

The encoder's strided layers turn 32 samples into 8 numbers, and the decoder's transposed ones turn
them back. Training sees whole clips. Streaming gives the same sound, however it is cut.
"""

import argparse
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jax_rrconv as rr

RATE, CHUNK = 16_000, 128
# Each layer's input channels, output channels and stride, and whether it is transposed.
LAYERS = ((1, 16, 4, False), (16, 8, 8, False), (8, 16, 8, True), (16, 1, 4, True))

Kernels = Sequence[jax.Array]
States = Sequence[rr.CausalState]


def empty_states(batch: int) -> States:
    return [
        rr.CausalState.empty(batch, 2 * stride, ins, strides=stride, transpose=transpose)
        for ins, _, stride, transpose in LAYERS
    ]


def codec(kernels: Kernels, states: States, sound: jax.Array) -> tuple[States, jax.Array]:
    """Encodes and decodes the next samples, (batch, length, 1)."""
    next_states = []
    for (_, outs, stride, transpose), kernel, state in zip(LAYERS, kernels, states, strict=True):
        activation = "silu" if outs == 16 else None
        sound, state = rr.causal_conv_step(
            state, sound, kernel, strides=stride, transpose=transpose, activation=activation
        )
        next_states.append(state)
    return next_states, sound


def chords(key: jax.Array, batch: int, length: int) -> jax.Array:
    """Each clip has three notes from 100 to 800 Hz."""
    octaves, phases = jax.random.uniform(key, (2, batch, 1, 3))
    seconds = jnp.arange(length)[None, :, None] / RATE
    return jnp.sin(2 * jnp.pi * (100 * 8**octaves * seconds + phases)).mean(-1, keepdims=True)


def train(steps: int) -> Kernels:
    rng, optimizer = np.random.default_rng(0), optax.adam(1e-2)
    shapes = [(2 * stride, ins, outs) for ins, outs, stride, _ in LAYERS]
    kernels = [jnp.asarray(rng.normal(0, (s[0] * s[1]) ** -0.5, s), jnp.float32) for s in shapes]

    def loss(kernels: Kernels, sound: jax.Array) -> jax.Array:
        return jnp.mean((codec(kernels, empty_states(len(sound)), sound)[1] - sound) ** 2)

    def step(carry: Any, key: jax.Array) -> tuple[Any, None]:
        kernels, moments = carry
        updates, moments = optimizer.update(jax.grad(loss)(kernels, chords(key, 8, 512)), moments)
        return (optax.apply_updates(kernels, updates), moments), None

    keys = jax.random.split(jax.random.key(0), steps)
    return jax.lax.scan(step, (kernels, optimizer.init(kernels)), keys)[0][0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500)
    kernels, sound = train(parser.parse_args().steps), chords(jax.random.key(1), 1, RATE)

    run, states, pieces = jax.jit(codec), empty_states(1), []
    for start in range(0, RATE, CHUNK):
        states, piece = run(kernels, states, sound[:, start : start + CHUNK])
        pieces.append(piece)
    streamed, (_, whole) = np.concatenate(pieces, 1), run(kernels, empty_states(1), sound)

    ratio = 10 * np.log10(np.mean(sound**2) / np.mean((streamed - sound) ** 2))
    print(f"Signal to noise, in decibels: {ratio:.1f}")
    print(f"{len(pieces)} chunks differ from one call by {np.abs(streamed - whole).max():.1e}")


if __name__ == "__main__":
    main()
