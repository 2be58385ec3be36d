"""Trains a small convolutional language model on packed documents, and then streams from it.

The documents are the paragraphs of Python's language reference (PSF licence), which Python ships
for ``help()``. A token is a byte.
"""

import argparse
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax
import tqdm
from flax import nnx

import jax_rrconv as rr
from jax_rrconv.nnx import RegionConv

BATCH, LENGTH, WIDTH, PAD = 8, 256, 96, -1


class Block(nnx.Module):
    def __init__(self, window: int, rngs: nnx.Rngs) -> None:
        self.norm = nnx.RMSNorm(WIDTH, rngs=rngs)
        self.conv = RegionConv(
            WIDTH,
            WIDTH,
            window,
            padding="CAUSAL",
            feature_group_count=WIDTH,
            pad_label=PAD,
            rngs=rngs,
        )
        self.widen = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs)
        self.narrow = nnx.Linear(2 * WIDTH, WIDTH, rngs=rngs)

    def mix(self, x: jax.Array) -> jax.Array:
        return self.narrow(nnx.glu(self.widen(x)))


class Model(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(256, WIDTH, rngs=rngs)
        self.blocks = nnx.List([Block(window, rngs) for window in (4, 4, 8, 12)])
        self.head = nnx.Sequential(nnx.RMSNorm(WIDTH, rngs=rngs), nnx.Linear(WIDTH, 256, rngs=rngs))

    def __call__(self, tokens: jax.Array, regions: jax.Array) -> jax.Array:
        x = self.embed(tokens)
        for block in self.blocks:
            x += block.mix(block.conv(block.norm(x), regions))
        return self.head(x)

    @nnx.jit
    def step(
        self, states: list[rr.CausalState], tokens: jax.Array
    ) -> tuple[jax.Array, list[rr.CausalState]]:
        x, next_states = self.embed(tokens), []
        for block, state in zip(self.blocks, states, strict=True):
            y, state = block.conv.step(state, block.norm(x))
            x += block.mix(y)
            next_states.append(state)
        return self.head(x), next_states


def pack(documents: list[bytes]) -> tuple[jax.Array, jax.Array]:
    """Rows of tokens and their labels. Each document goes into the first row that has room."""
    rows: list[list[bytes]] = []
    for document in documents:
        row = next((row for row in rows if sum(map(len, row)) + len(document) <= LENGTH), None)
        rows.append([document]) if row is None else row.append(document)
    most = max(map(len, rows))
    lengths = [[*map(len, row)] + [0] * (most - len(row)) for row in rows]
    tokens = np.array([list(b"".join(row).ljust(LENGTH)) for row in rows])
    return jnp.asarray(tokens), rr.regions_from_lengths(lengths, LENGTH, pad_label=PAD)


@nnx.jit
def train_step(
    model: Model, optimizer: nnx.Optimizer[Model], tokens: jax.Array, regions: jax.Array
) -> jax.Array:
    def loss(model: Model) -> jax.Array:
        logits = model(tokens, regions)[:, :-1]
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:])
        return losses.mean(where=(regions[:, 1:] == regions[:, :-1]) & (regions[:, 1:] != PAD))

    value, gradients = nnx.value_and_grad(loss)(model)
    optimizer.update(model, gradients)
    return value


def generate(model: Model, prompt: bytes, count: int) -> tuple[jax.Array, jax.Array]:
    """Reads the prompt as one chunk, then samples a token at a time. Gives tokens and logits."""
    states = [block.conv.empty_state((1, WIDTH)) for block in model.blocks]
    chunks, logits = [jnp.array(list(prompt))], []
    for key in jax.random.split(jax.random.key(0), count):
        chunk_logits, states = model.step(states, chunks[-1])
        logits.append(chunk_logits)
        chunks.append(jax.random.categorical(key, chunk_logits[-1:] / 0.6))
    return jnp.concatenate(chunks[:-1]), jnp.concatenate(logits)


def train(steps: int) -> tuple[Model, jax.Array, jax.Array]:
    """The model, and the rows of tokens and labels that it learnt from."""
    paragraphs = (" ".join(p.split()) for text in topics.values() for p in text.split("\n\n"))
    documents = list(dict.fromkeys(p.encode()[:LENGTH] for p in paragraphs if p.endswith(".")))
    tokens, regions = pack(documents)
    print(f"Packed {len(documents)} documents into {len(tokens)} rows of {LENGTH} tokens")

    model = Model(nnx.Rngs(0))
    optimizer = nnx.Optimizer(
        model, optax.adam(optax.cosine_decay_schedule(5e-3, steps)), wrt=nnx.Param
    )
    losses = []
    for rows in (bar := tqdm.tqdm(np.random.default_rng(0).choice(len(tokens), (steps, BATCH)))):
        losses.append(float(train_step(model, optimizer, tokens[rows], regions[rows])))
        bar.set_postfix(loss=f"{losses[-1]:.2f}", refresh=False)
    print(f"Training loss in nats a byte: {losses[0]:.2f} at first, {losses[-1]:.2f} at last")
    return model, tokens, regions


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600, help="how long to train")
    jax.config.update("jax_default_matmul_precision", "highest")  # so that rounding hides nothing
    model, tokens, regions = train(parser.parse_args().steps)

    apply = nnx.jit(Model.__call__)
    alone = lambda tokens: apply(model, tokens, jnp.zeros_like(tokens))
    row = (regions.max(-1) == 2).argmax()  # one with three documents
    separate = jnp.concatenate([alone(tokens[row][regions[row] == i]) for i in range(3)])
    results = {
        "Packed with labels": apply(model, tokens[row], regions[row]),
        "Packed without labels": alone(tokens[row]),
    }
    for title, logits in results.items():
        error = abs(logits[: len(separate)] - separate).max()
        print(f"{title}: logits differ from separate calls by {error:.1e}")

    text, logits = generate(model, b"The value of ", 100)
    print(f"Streamed: logits differ from one call by {abs(logits - alone(text)).max():.1e}")
    print(ascii(bytes(text.tolist()).decode(errors="replace")))


if __name__ == "__main__":
    main()
