"""Times a training step of whole Flax models, with Flax's convolution and with the drop-in.

A step is the loss, its gradients and a step of gradient descent, in bfloat16 with float32
parameters. The two forms of a model differ in the ``conv_general_dilated`` argument alone.
"""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen

import jax_rrconv as rr
from benchmarks.timing import measure

CLASSES = 1000
DTYPE = jnp.bfloat16
BRANCH_SCALE = 0.1  # keeps an untrained model from amplifying its rounding errors
CONVOLUTIONS = (jax.lax.conv_general_dilated, rr.conv_general_dilated)


class Model(linen.Module):
    convolution: Callable[..., jax.Array]
    most_blocks: int  # in a stage

    def conv(
        self, x: jax.Array, width: int, window: int, stride: int = 1, **options: Any
    ) -> jax.Array:
        options |= {"dtype": DTYPE, "conv_general_dilated": self.convolution}
        return linen.Conv(width, (window, window), stride, **options)(x)


class ConvNeXt(Model):
    """The widths and depths of ConvNeXt-T."""

    @linen.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        norm = lambda x: linen.LayerNorm(dtype=DTYPE)(x)
        for stage, (width, blocks) in enumerate([(96, 3), (192, 3), (384, 9), (768, 3)]):
            x = self.conv(norm(x), width, 2, 2) if stage else norm(self.conv(x, width, 4, 4))
            for _ in range(min(blocks, self.most_blocks)):
                y = norm(self.conv(x, width, 7, feature_group_count=width))
                y = linen.gelu(linen.Dense(4 * width, dtype=DTYPE)(y))
                x += BRANCH_SCALE * linen.Dense(width, dtype=DTYPE)(y)
        return linen.Dense(CLASSES)(norm(x.mean((1, 2))))


class RepLKNet(Model):
    """The widths, depths and windows of RepLKNet-31B, with its parallel 5x5 branches."""

    @linen.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        norm = lambda x: linen.BatchNorm(use_running_average=False, dtype=DTYPE)(x)
        conv = lambda *args, **options: norm(self.conv(*args, use_bias=False, **options))
        depthwise = lambda x, *args: conv(x, x.shape[-1], *args, feature_group_count=x.shape[-1])
        x = linen.relu(depthwise(linen.relu(conv(x, 128, 3, 2)), 3))
        for width, blocks, window in [(128, 2, 31), (256, 2, 29), (512, 18, 27), (1024, 2, 13)]:
            x = linen.relu(depthwise(linen.relu(conv(x, width, 1)), 3, 2))
            for _ in range(min(blocks, self.most_blocks)):
                y = linen.relu(conv(norm(x), width, 1))
                y = linen.relu(depthwise(y, window) + depthwise(y, 5))
                x += BRANCH_SCALE * conv(y, width, 1)
                x += BRANCH_SCALE * conv(linen.gelu(conv(norm(x), 4 * width, 1)), width, 1)
        return linen.Dense(CLASSES)(norm(x).mean((1, 2)))


MODELS = {"convnext-t": (ConvNeXt, 128), "replknet-31b": (RepLKNet, 32)}  # with their batch sizes


def make_operands(model: Model, batch: int, size: int) -> tuple[Any, jax.Array, jax.Array]:
    """Drawn on the host, which spares compiling the initialisers."""
    rng = np.random.default_rng(0)

    def draw(path: Any, leaf: jax.ShapeDtypeStruct) -> np.ndarray:
        if path[-1].key != "kernel":
            return np.full(leaf.shape, path[-1].key == "scale", np.float32)
        return rng.standard_normal(leaf.shape, np.float32) * (leaf.shape[-1] / leaf.size) ** 0.5

    images = rng.standard_normal((batch, size, size, 3), np.float32).astype(DTYPE)
    shapes = jax.eval_shape(model.init, jax.random.key(0), images)["params"]
    classes = rng.integers(CLASSES, size=(batch, 1))
    return jax.device_put((jax.tree.map_with_path(draw, shapes), images, classes))


def training_step(
    model: Model, params: Any, images: jax.Array, classes: jax.Array
) -> tuple[jax.Array, Any]:
    def loss(params: Any) -> jax.Array:
        logits, _ = model.apply({"params": params}, images, mutable=["batch_stats"])
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), classes, -1).mean()

    value, gradients = jax.value_and_grad(loss)(params)
    return value, jax.tree.map(lambda p, g: p - 0.1 * g, params, gradients)


def update_cosine(before: Any, *after: Any) -> float:
    flatten = lambda tree: np.concatenate(jax.tree.leaves(jax.device_get(tree)), axis=None)
    start = flatten(before)
    a, b = ((flatten(params) - start).astype(np.float64) for params in after)
    return float(a @ b / np.sqrt((a @ a) * (b @ b)))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.models", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--batch", type=int, help="replaces each batch size")
    parser.add_argument("--size", type=int, default=224, help="the images' height and width")
    parser.add_argument("--blocks", type=int, default=sys.maxsize, help="caps each stage's depth")
    args = parser.parse_args()

    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}; milliseconds by wall clock\n")
    print("| model | batch | Flax | drop-in | speed-up | spread | losses | cosine of the updates |")
    print("|---" * 8 + "|")
    for name in args.models:
        cls, batch = MODELS[name]
        models = [cls(convolution, args.blocks) for convolution in CONVOLUTIONS]
        params, images, classes = make_operands(models[0], args.batch or batch, args.size)
        # One at a time: compilations that share the device would disturb each other's autotuning.
        steps = [jax.jit(partial(training_step, model)) for model in models]
        runs = [partial(step, params, images, classes) for step in steps]
        losses, updated = zip(*(run() for run in runs), strict=True)
        cosine = update_cosine(params, *updated)
        timings = [measure(run, wall_clock=True) for run in runs]
        theirs, ours = (timing.microseconds / 1e3 for timing in timings)
        print(
            f"| {name} | {len(images)} | {theirs:.1f} | {ours:.1f} | {theirs / ours:.2f} | "
            f"{max(t.spread for t in timings):.0%} | {losses[0]:.4f}, {losses[1]:.4f} | "
            f"{cosine:.4f} |",
            flush=True,
        )
        # Rounding to bfloat16 flips some ReLUs, so the updates agree only roughly.
        if not (abs(losses[1] / losses[0] - 1) < 0.01 and cosine > 0.8):
            raise SystemExit(f"{name}: the two steps disagree")


if __name__ == "__main__":
    main()
