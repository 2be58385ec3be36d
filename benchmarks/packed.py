"""Times the gradient of unedited Flax models on 32 pictures or clips of different sizes.

"ours" is the model under `per_item`. Its rivals run it under lax, and give wrong answers: "canvas"
on the same canvas, whose boundaries it ignores, and "padded" with a row for each item.
"""

import argparse
import itertools
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_rrconv as rr
from benchmarks.packed_inputs import INPUTS, Inputs
from benchmarks.packed_models import CLASSES, ConvNeXtV2Tiny, Model, ResNet50, Wav2Vec2
from benchmarks.timing import measure

MODELS: dict[str, tuple[Callable[..., Model], Inputs]] = {
    "resnet-bn": (ResNet50, INPUTS["pictures"]),
    "resnet-gn": (partial(ResNet50, has_group_norm=True), INPUTS["pictures"]),
    "convnext-v2": (ConvNeXtV2Tiny, INPUTS["pictures"]),
    "wav2vec2": (Wav2Vec2, INPUTS["clips"]),
}
CONTENDERS = ("padded", "canvas", "ours")
Outcome = tuple[jax.Array, jax.Array]  # the loss and the logits


def make_variables(model: Model, item: np.ndarray) -> Any:
    """Drawn on the host, which spares compiling the initialisers."""
    rng = np.random.default_rng(0)

    def draw(path: Any, leaf: jax.ShapeDtypeStruct) -> np.ndarray:
        name = path[-1].key
        if name != "kernel":
            return np.full(leaf.shape, name in ("scale", "var"), np.float32)
        return rng.standard_normal(leaf.shape, np.float32) * (leaf.shape[-1] / leaf.size) ** 0.5

    shapes = jax.eval_shape(model.init, jax.random.key(0), item[None])
    return jax.device_put(jax.tree.map_with_path(draw, shapes))


def pack_tightly(items: list[np.ndarray], row: tuple[int, ...], align: int) -> rr.Packed:
    """On the fewest rows that hold the items."""
    for rows in range(1, len(items)):
        try:
            return rr.pack(items, (rows, *row), align=align)
        except ValueError:
            continue
    return rr.pack(items, (len(items), *row), align=align)


def batch_loss(model: Model, variables: Any, batch: Any, classes: jax.Array) -> Outcome:
    logits = jnp.asarray(model.apply(variables, batch), jnp.float32)
    return -(jax.nn.log_softmax(logits) * jax.nn.one_hot(classes, CLASSES)).sum(), logits


def packed_loss(model: Model, variables: Any, packed: rr.Packed, classes: jax.Array) -> Outcome:
    loss = lambda variables, item, label: batch_loss(model, variables, item[None], label[None])
    losses, logits = rr.per_item(loss, in_axes=(None, None, 0))(variables, packed, classes)
    return losses.sum(), logits[:, 0]


def gradient(loss: Callable[..., Outcome], variables: Any, *batch: Any) -> tuple[Any, jax.Array]:
    of_params = lambda params: loss({**variables, "params": params}, *batch)
    return jax.grad(of_params, has_aux=True)(variables["params"])


def report(name: str, args: argparse.Namespace) -> None:
    cls, inputs = MODELS[name]
    model, rng = cls(most_blocks=args.blocks, thinning=args.shrink), np.random.default_rng(0)
    shrunk = lambda size: tuple(side // args.shrink for side in size)
    sizes = map(shrunk, itertools.islice(inputs.sizes(args.seed), args.items))
    items = [rng.standard_normal((*size, inputs.channels)).astype(model.dtype) for size in sizes]
    packed = pack_tightly(items, shrunk(inputs.row), inputs.align)
    padded = np.zeros((len(items), *shrunk(inputs.padded), inputs.channels), model.dtype)
    for row, item in zip(padded, items, strict=True):
        row[*map(slice, item.shape)] = item
    variables, classes = make_variables(model, items[0]), rng.integers(CLASSES, size=len(items))
    rows = len(packed.values)
    calls = {
        "padded": (batch_loss, padded, classes),
        "canvas": (batch_loss, packed.values, classes[:rows]),
        "ours": (packed_loss, packed, classes),
    }
    alone = jax.jit(model.apply)(variables, items[0][None])[0].astype(float) if args.check else None
    for who in args.contenders:
        loss, *batch = calls[who]
        operands = variables, *jax.device_put(batch)
        start = time.perf_counter()
        traced = jax.jit(partial(gradient, partial(loss, model))).trace(*operands)
        seconds = time.perf_counter() - start
        run = partial(traced.lower().compile(), *operands)
        timing, error = measure(run), ""
        if alone is not None and who != "canvas":
            error = f"{jnp.linalg.norm(run()[1][0] - alone) / jnp.linalg.norm(alone):.1%}"
        print(
            f"| {name} | {rows}, {(packed.regions >= 0).mean():.0%} full | {who} | "
            f"{timing.microseconds / 1e3:.1f} | {timing.spread:.0%} | {seconds:.1f} | {error} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.packed", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument(
        "--with", nargs="+", choices=CONTENDERS, default=CONTENDERS, dest="contenders"
    )
    parser.add_argument("--items", type=int, default=32)
    parser.add_argument("--seed", type=int, default=0, help="of the items' sizes")
    parser.add_argument("--blocks", type=int, default=sys.maxsize, help="caps each stage's depth")
    parser.add_argument("--shrink", type=int, default=1, help="divides every size and width")
    parser.add_argument(
        "--check", action="store_true", help="compares the first item's logits with its own call"
    )
    args = parser.parse_args()

    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}\n")
    print("| model | rows | contender | milliseconds | spread | seconds to trace | error |")
    print("|---" * 7 + "|")
    for name in args.models:
        report(name, args)


if __name__ == "__main__":
    main()
