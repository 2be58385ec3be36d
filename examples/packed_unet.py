"""Trains a small U-Net to denoise several photographs that are packed into one canvas.

Every layer takes the canvas's labels, so each photograph gets what it would get alone. They come
with scikit-image: Eileen Collins (NASA, public domain), Stefan van der Walt's cat Chelsea (CC0),
Rachel Michetti's coffee (CC0) and a rocket (SpaceX, public domain).
"""

import argparse
from functools import partial

import jax
import jax.numpy as jnp
import matplotlib.figure
import numpy as np
import optax
import skimage
import tqdm
from flax import nnx

import jax_rrconv as rr
from jax_rrconv.nnx import RegionConv, RegionConvTranspose, RegionGroupNorm

WIDTHS, NOISE, EMPTY = (16, 32, 48), 0.15, 0
CANVAS = (128, 160)
# Each starts at a multiple of 4, the product of the network's strides.
PLACES = {
    "astronaut": np.s_[:64, :64],
    "chelsea": np.s_[:64, 64:160],
    "coffee": np.s_[64:124, :88],
    "rocket": np.s_[64:112, 88:160],
}


class UNet(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        conv = partial(RegionConv, kernel_size=(3, 3), pad_label=EMPTY, rngs=rngs)
        up = partial(RegionConvTranspose, kernel_size=(4, 4), strides=2, pad_label=EMPTY, rngs=rngs)
        steps = list(zip((3, *WIDTHS), WIDTHS, strict=False))
        norm = partial(RegionGroupNorm, num_groups=4, activation="relu", pad_label=EMPTY, rngs=rngs)
        self.first = conv(*steps[0], activation="relu")
        self.encoder = nnx.List([conv(a, b) for a, b in steps[1:]])
        self.norms = nnx.List([norm(width) for width in WIDTHS[1:]])
        self.decoder = nnx.List([up(b, a, activation="relu") for a, b in steps[:0:-1]])
        self.head = conv(WIDTHS[0], 3)

    def __call__(self, image: jax.Array, regions: jax.Array) -> jax.Array:
        x, skips = self.first(image, regions), []
        for layer, norm in zip(self.encoder, self.norms, strict=True):
            skips.append((x, regions))
            x = rr.region_pool(x, regions, pool_window=(2, 2), pad_label=EMPTY)
            regions = rr.propagate_regions(regions, (2, 2), strides=2, padding="VALID")
            x = norm(layer(x, regions)[None], regions[None], len(PLACES) + 1)[0]
        for up, (skip, finer) in zip(self.decoder, reversed(skips), strict=True):
            x, regions = skip + up(x, regions, finer), finer
        return image + self.head(x, regions)


def pack() -> tuple[jax.Array, jax.Array]:
    canvas, regions = np.zeros((*CANVAS, 3), np.float32), np.full(CANVAS, EMPTY)
    for label, (name, place) in enumerate(PLACES.items(), EMPTY + 1):
        photograph = getattr(skimage.data, name)()
        canvas[place] = skimage.transform.resize(photograph, canvas[place].shape)
        regions[place] = label
    return jnp.asarray(canvas), jnp.asarray(regions)


@jax.jit
def add_noise(clean: jax.Array, regions: jax.Array, seed: int) -> jax.Array:
    noise = NOISE * jax.random.normal(jax.random.key(seed), clean.shape)
    return clean + noise * (regions != EMPTY)[..., None]


def error(image: jax.Array, clean: jax.Array, regions: jax.Array) -> jax.Array:
    return jnp.square(image - clean).mean(where=(regions != EMPTY)[..., None])


@nnx.jit
def train_step(
    model: UNet, optimizer: nnx.Optimizer[UNet], clean: jax.Array, regions: jax.Array, seed: int
) -> jax.Array:
    loss = lambda model: error(model(add_noise(clean, regions, seed), regions), clean, regions)
    value, gradients = nnx.value_and_grad(loss)(model)
    optimizer.update(model, gradients)
    return value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400, help="how long to train")
    parser.add_argument("--output", default="denoised.png", help="where to save the picture")
    args = parser.parse_args()
    jax.config.update("jax_default_matmul_precision", "highest")  # so that rounding hides nothing

    (clean, regions), model = pack(), UNet(nnx.Rngs(0))
    schedule = optax.cosine_decay_schedule(5e-3, args.steps)
    optimizer = nnx.Optimizer(model, optax.adam(schedule), wrt=nnx.Param)
    for seed in (bar := tqdm.trange(args.steps)):
        loss = train_step(model, optimizer, clean, regions, seed)
        bar.set_postfix(loss=f"{loss:.4f}", refresh=False)

    apply, noisy = nnx.jit(UNet.__call__), add_noise(clean, regions, args.steps)
    denoised = apply(model, noisy, regions)
    before, after = (error(image, clean, regions) for image in (noisy, denoised))
    print(f"With fresh noise: mean squared error {before:.4f}, and once denoised {after:.4f}")
    alone = lambda place: abs(apply(model, noisy[place], regions[place]) - denoised[place]).max()
    print(f"Each photograph differs from its own call by {max(map(alone, PLACES.values())):.1e}")
    spoiled = apply(model, noisy.at[PLACES["chelsea"]].set(jnp.nan), regions)
    changed = (spoiled.view(jnp.int32) != denoised.view(jnp.int32)).at[PLACES["chelsea"]].set(False)
    print(f"With NaN for the cat, values that change elsewhere: {changed.sum()}")

    figure = matplotlib.figure.Figure((10, 4.4), layout="constrained")
    for i, (title, image) in enumerate({"Noisy": noisy, "Denoised": denoised}.items(), 1):
        figure.add_subplot(1, 2, i, title=title, xticks=[], yticks=[]).imshow(image.clip(0, 1))
    figure.savefig(args.output)
    print(f"Saved {args.output}")


if __name__ == "__main__":
    main()
