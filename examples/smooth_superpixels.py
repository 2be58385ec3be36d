"""Smooths a photograph inside its superpixels, so that edges stay sharp.

The photograph is NASA's portrait of Eileen Collins (public domain), which scikit-image ships.
"""

import argparse

import jax
import jax.numpy as jnp
import matplotlib.figure
import numpy as np
import skimage

import jax_rrconv as rr

WINDOW = 15


def smooth(image: jax.Array, labels: jax.Array, sigma: jax.Array) -> jax.Array:
    """A Gaussian blur of one (height, width, 3) image that mixes only pixels with equal labels."""
    bell = jnp.exp(-0.5 * jnp.square((jnp.arange(WINDOW) - WINDOW // 2) / sigma))
    kernel = jnp.broadcast_to(jnp.outer(bell, bell)[:, :, None, None], (WINDOW, WINDOW, 1, 3))
    return rr.region_conv(image, kernel, labels, feature_group_count=3, normalize="weight")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", default="smoothed.png", help="where to save the picture")
    output = parser.parse_args().output

    photo = skimage.util.img_as_float32(skimage.data.astronaut())
    superpixels = skimage.segmentation.slic(photo, n_segments=500, compactness=8)
    # One label everywhere gives an ordinary blur, for comparison.
    labels = jnp.stack([superpixels, np.zeros_like(superpixels)])

    def distortion(sigma: jax.Array, labels: jax.Array) -> tuple[jax.Array, jax.Array]:
        smoothed = smooth(photo, labels, sigma)
        return jnp.square(smoothed - photo).mean(), smoothed

    step = jax.jit(jax.vmap(jax.value_and_grad(distortion, has_aux=True), in_axes=(None, 0)))
    sigma = jnp.float32(4)
    print(rr.explain(step, sigma, labels), end="\n\n")
    (errors, smoothed), slopes = step(sigma, labels)

    titles = ["Smoothed inside superpixels", "Ordinary blur, same kernel"]
    for title, error, slope in zip(titles, errors, slopes, strict=True):
        print(f"{title}: mean squared change {error:.5f}, its derivative in sigma {slope:.5f}")

    panels = {
        "Original": photo,
        f"{superpixels.max()} superpixels": skimage.segmentation.mark_boundaries(
            photo, superpixels
        ),
        **dict(zip(titles, smoothed, strict=True)),
    }
    figure = matplotlib.figure.Figure(figsize=(16, 4.6), layout="constrained")
    for axes, (title, picture) in zip(figure.subplots(1, 4), panels.items(), strict=True):
        axes.imshow(np.clip(picture, 0, 1))
        axes.set_title(title)
        axes.set_axis_off()
    figure.savefig(output)
    print(f"Saved {output}")


if __name__ == "__main__":
    main()
