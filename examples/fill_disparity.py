"""Fills the holes of a stereo disparity map from pixels of the same superpixel.

To measure the error, it also hides and fills some pixels whose disparity is known. The scene is
from the Middlebury 2014 stereo data set (Scharstein et al.), which scikit-image ships.
"""

import argparse

import jax
import jax.numpy as jnp
import matplotlib.figure
import numpy as np
import skimage

import jax_rrconv as rr

WINDOW, SIGMA = 9, 2.0


@jax.jit
def grow(disparity: jax.Array, segments: jax.Array) -> jax.Array:
    """Gives each hole (NaN) the weighted mean of the known pixels nearby in its segment, if any."""
    bell = jnp.exp(-0.5 * jnp.square((jnp.arange(WINDOW) - WINDOW // 2) / SIGMA))
    known = ~jnp.isnan(disparity)
    # A hole's label matches no output, so its NaN enters no sum.
    sources = jnp.where(known, segments, -1)
    means = rr.region_conv(
        disparity[..., None],
        jnp.outer(bell, bell)[..., None, None],
        sources,
        segments,
        normalize="weight",
    )[..., 0]
    # Disparities are positive, and a window with nothing in it gives 0.
    return jnp.where(~known & (means > 0), means, disparity)


def fill(disparity: jax.Array, segments: jax.Array) -> jax.Array:
    """Fills inside the segments until nothing changes, and then what is left from anywhere."""
    for labels in (segments, jnp.zeros_like(segments)):
        while not jnp.array_equal(grown := grow(disparity, labels), disparity, equal_nan=True):
            disparity = grown
    return disparity


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", default="filled.png", help="where to save the picture")
    output = parser.parse_args().output

    photo, _, measured = skimage.data.stereo_motorcycle()
    holes = ~np.isfinite(measured)
    truth = jnp.where(holes, jnp.nan, measured)
    superpixels = jnp.asarray(skimage.segmentation.slic(photo, n_segments=1500, compactness=10))

    blocks = np.random.default_rng(0).random([size // 12 + 1 for size in holes.shape]) < 0.1
    hidden = blocks.repeat(12, 0).repeat(12, 1)[: len(holes), : holes.shape[1]] & ~holes
    print(f"{holes.mean():.1%} of the map is holes; hiding another {hidden.mean():.1%} as a test")
    methods = {"Inside superpixels": superpixels, "From anywhere": jnp.zeros_like(superpixels)}
    for title, segments in methods.items():
        errors = abs(fill(jnp.where(hidden, jnp.nan, truth), segments) - truth)[hidden]
        print(f"{title}: mean error {errors.mean():.3f} px, {(errors > 2).mean():.1%} over 2 px")

    filled = fill(truth, superpixels)
    print(f"Holes left: {jnp.isnan(filled).sum()}")
    panels = {"Left view": photo, "Disparity, with holes": truth, "Filled": filled}
    figure = matplotlib.figure.Figure(figsize=(16, 4), layout="constrained")
    for axes, (title, picture) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        axes.imshow(picture)
        axes.set_title(title)
        axes.set_axis_off()
    figure.savefig(output)
    print(f"Saved {output}")


if __name__ == "__main__":
    main()
