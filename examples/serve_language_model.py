"""Serves the model of packed_language_model.py with continuous batching.

Requests come and go while others decode. Every step runs one compiled program on a fixed budget of
tokens, in which pieces of prompts and single sampled tokens lie end to end.
"""

import argparse
import collections
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jax_rrconv as rr
from examples.packed_language_model import WIDTH, Model, train

SLOTS, BUDGET, LONGEST = 3, 16, 96
PROMPTS = [
    b"The value of ",
    b"If the expression is evaluated in a class definition, ",
    b"A ",
    b"When a function is called, the ",
    b"Objects ",
    b"This method should return ",
    b"It is ",
]


@dataclasses.dataclass
class Request:
    text: list[int]
    final_length: int
    consumed: int = 0
    logits: list[np.ndarray] = dataclasses.field(default_factory=list)


@jax.jit(donate_argnames="pools")
def step(
    model: Model, pools: list[jax.Array], tokens: jax.Array, ends: jax.Array, has_state: jax.Array
) -> tuple[jax.Array, list[jax.Array]]:
    x, updated = model.embed(tokens), []
    for block, pool in zip(model.blocks, pools, strict=True):
        assert block.conv.bias is not None
        y, pool = rr.causal_conv1d_update(
            pool, block.norm(x), block.conv.kernel[...], jnp.arange(SLOTS), ends,
            has_state=has_state, bias=block.conv.bias[...],
        )  # fmt: skip
        x += block.mix(y)
        updated.append(pool)
    return model.head(x), updated


def serve(model: Model, requests: list[Request]) -> None:
    pools = [jnp.zeros((SLOTS, block.conv.kernel.shape[0] - 1, WIDTH)) for block in model.blocks]
    waiting, rng = collections.deque(requests), np.random.default_rng(0)
    running: list[Request | None] = [None] * SLOTS
    while waiting or any(running):
        running = [r or (waiting.popleft() if waiting else None) for r in running]
        # A request that finds the budget spent sits this step out.
        tokens: list[int] = []
        ends = [0]
        for r in running:
            tokens += r.text[r.consumed :][: BUDGET - len(tokens)] if r else []
            ends.append(len(tokens))
        has_state = np.array([bool(r and r.consumed) for r in running])
        padded = np.pad(tokens, (0, BUDGET - len(tokens)))
        logits, pools = step(model, pools, padded, np.array(ends), has_state)

        for slot, own in enumerate(np.split(np.asarray(logits), ends[1:])[:SLOTS]):
            if (r := running[slot]) is None:
                continue
            r.logits += list(own)
            r.consumed += len(own)
            if r.consumed == r.final_length:
                print(f"{bytes(r.text).decode(errors='replace')!a} leaves slot {slot}")
                running[slot] = None
            elif r.consumed == len(r.text):
                r.text.append(int(np.argmax(own[-1] / 0.6 + rng.gumbel(size=256))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600, help="how long to train")
    jax.config.update("jax_default_matmul_precision", "highest")  # so that rounding hides nothing
    model, _, _ = train(parser.parse_args().steps)

    requests = [Request(list(p), min(len(p) + 40 + 5 * i, LONGEST)) for i, p in enumerate(PROMPTS)]
    serve(model, requests)

    texts = jnp.array([np.pad(r.text, (0, LONGEST - len(r.text))) for r in requests])
    alone = np.asarray(nnx.jit(Model.__call__)(model, texts, jnp.zeros_like(texts)))
    error = max(abs(a[: r.consumed] - r.logits).max() for a, r in zip(alone, requests, strict=True))
    print(f"Logits differ from those of each request alone by {error:.1e}")


if __name__ == "__main__":
    main()
