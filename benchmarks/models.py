"""Times a training step of whole models, with lax's convolution and with the drop-in.

A step is the loss, its gradients and a step of gradient descent, in bfloat16 with float32
parameters. The two forms of a Flax model differ in the ``conv_general_dilated`` argument alone,
and those of the Equinox model in a call of `accelerate`.
"""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from flax import linen

import jax_rrconv as rr
from benchmarks.equinox_convnext import convnext
from benchmarks.timing import measure

CLASSES = 1000
DTYPE = jnp.bfloat16
BRANCH_SCALE = 0.1  # keeps an untrained model from amplifying its rounding errors
# Whether each form of a model has the drop-in, and its type. The last shows the others' rounding.
FORMS = ((False, DTYPE), (True, DTYPE), (True, jnp.float32))


class Model(linen.Module):
    has_drop_in: bool
    dtype: Any
    most_blocks: int  # in a stage

    def conv(
        self, x: jax.Array, width: int, window: int, stride: int = 1, **options: Any
    ) -> jax.Array:
        convolution = (rr if self.has_drop_in else jax.lax).conv_general_dilated
        options |= {"dtype": self.dtype, "conv_general_dilated": convolution}
        return linen.Conv(width, (window, window), stride, **options)(x)


class ConvNeXt(Model):
    """The widths and depths of ConvNeXt-T."""

    @linen.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        norm = lambda x: linen.LayerNorm(dtype=self.dtype)(x)
        for stage, (width, blocks) in enumerate([(96, 3), (192, 3), (384, 9), (768, 3)]):
            x = self.conv(norm(x), width, 2, 2) if stage else norm(self.conv(x, width, 4, 4))
            for _ in range(min(blocks, self.most_blocks)):
                y = norm(self.conv(x, width, 7, feature_group_count=width))
                y = linen.gelu(linen.Dense(4 * width, dtype=self.dtype)(y))
                x += BRANCH_SCALE * linen.Dense(width, dtype=self.dtype)(y)
        return linen.Dense(CLASSES)(norm(x.mean((1, 2))))


class RepLKNet(Model):
    """The widths, depths and windows of RepLKNet-31B, with its parallel 5x5 branches."""

    @linen.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        norm = lambda x: linen.BatchNorm(use_running_average=False, dtype=self.dtype)(x)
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


# A model gives its logits from its parameters and a batch of images.
Apply = Callable[[Any, jax.Array], jax.Array]
# The shapes of the parameters and of an image, and the model in each of FORMS.
Forms = tuple[Any, tuple[int, ...], list[Apply]]


def flax_forms(cls: type[Model], size: int, most_blocks: int) -> Forms:
    def apply(model: Model, params: Any, images: jax.Array) -> jax.Array:
        return jnp.asarray(model.apply({"params": params}, images, mutable=["batch_stats"])[0])

    models, image = [cls(*form, most_blocks) for form in FORMS], (size, size, 3)
    shapes = jax.eval_shape(models[0].init, jax.random.key(0), jnp.zeros((1, *image), DTYPE))
    return shapes["params"], image, [partial(apply, model) for model in models]


def equinox_forms(size: int, most_blocks: int) -> Forms:
    model = eqx.filter_eval_shape(convnext, CLASSES, most_blocks, BRANCH_SCALE, jax.random.key(0))
    shapes, rest = eqx.partition(model, lambda leaf: isinstance(leaf, jax.ShapeDtypeStruct))

    def apply(dtype: Any, params: Any, images: jax.Array) -> jax.Array:
        model = eqx.combine(jax.tree.map(lambda p: p.astype(dtype), params), rest)
        return jnp.asarray(jax.vmap(model)(images.astype(dtype)), jnp.float32)

    forms = [partial(rr.accelerate(apply) if ours else apply, dtype) for ours, dtype in FORMS]
    return shapes, (3, size, size), list(forms)


# With their batch sizes.
MODELS: dict[str, tuple[Callable[[int, int], Forms], int]] = {
    "convnext-t": (partial(flax_forms, ConvNeXt), 128),
    "replknet-31b": (partial(flax_forms, RepLKNet), 32),
    "equinox-convnext-t": (equinox_forms, 128),
}


def make_operands(shapes: Any, images: tuple[int, ...]) -> tuple[Any, jax.Array, jax.Array]:
    """Drawn on the host, which spares compiling the initialisers."""
    rng = np.random.default_rng(0)

    def draw(path: Any, leaf: jax.ShapeDtypeStruct) -> np.ndarray:
        name = jax.tree_util.keystr(path[-1:], simple=True)
        if name == "bias" or leaf.ndim == 1:  # a bias, or the scale of a norm
            return np.full(leaf.shape, name != "bias", np.float32)
        outputs = leaf.shape[-1 if name == "kernel" else 0]
        return rng.standard_normal(leaf.shape, np.float32) * (outputs / leaf.size) ** 0.5

    pixels = rng.standard_normal(images, np.float32).astype(DTYPE)
    classes = rng.integers(CLASSES, size=(len(pixels), 1))
    return jax.device_put((jax.tree.map_with_path(draw, shapes), pixels, classes))


def training_step(
    apply: Apply, params: Any, images: jax.Array, classes: jax.Array
) -> tuple[jax.Array, Any]:
    def loss(params: Any) -> jax.Array:
        return -jnp.take_along_axis(jax.nn.log_softmax(apply(params, images)), classes, -1).mean()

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
    parser.add_argument(
        "--float32", action="store_true", help="also gives each update's cosine to float32's"
    )
    args = parser.parse_args()

    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}; milliseconds by wall clock\n")
    print("| model | batch | lax | drop-in | speed-up | spread | losses | cosine of the updates |")
    print("|---" * 8 + "|")
    for name in args.models:
        forms, batch = MODELS[name]
        shapes, image, models = forms(args.size, args.blocks)
        params, images, classes = make_operands(shapes, (args.batch or batch, *image))
        # One at a time: compilations that share the device would disturb each other's autotuning.
        steps = [jax.jit(partial(training_step, model)) for model in models]
        *runs, run_in_float32 = (partial(step, params, images, classes) for step in steps)
        losses, updated = zip(*(run() for run in runs), strict=True)
        cosine = update_cosine(params, *updated)
        cosines = [cosine]
        if args.float32:
            with jax.default_matmul_precision("highest"):
                exact = run_in_float32()[1]
            cosines += [update_cosine(params, exact, rounded) for rounded in updated]
        timings = [measure(run, wall_clock=True) for run in runs]
        theirs, ours = (timing.microseconds / 1e3 for timing in timings)
        print(
            f"| {name} | {len(images)} | {theirs:.1f} | {ours:.1f} | {theirs / ours:.2f} | "
            f"{max(t.spread for t in timings):.0%} | {losses[0]:.4f}, {losses[1]:.4f} | "
            f"{', '.join(f'{c:.4f}' for c in cosines)} |",
            flush=True,
        )
        # Rounding to bfloat16 flips some ReLUs, so the updates agree only roughly.
        if not (abs(losses[1] / losses[0] - 1) < 0.01 and cosine > 0.8):
            raise SystemExit(f"{name}: the two steps disagree")


if __name__ == "__main__":
    main()
