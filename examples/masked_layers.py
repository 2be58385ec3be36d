"""Updates a network's features after a local edit, computing only the outputs that it reaches.

The photograph is Stefan van der Walt's cat Chelsea (CC0), which scikit-image ships.
"""

import argparse

import jax
import jax.numpy as jnp
import matplotlib.figure
import skimage

import jax_rrconv as rr

LAYERS = [(7, 1, 16), (5, 2, 32), (5, 2, 32), (3, 2, 32)]  # window, stride, channels


@jax.jit
def features(kernels: list[jax.Array], x: jax.Array) -> list[jax.Array]:
    outputs = []
    for kernel, (_, stride, _) in zip(kernels, LAYERS, strict=True):
        x = rr.grouped_conv(x, kernel, strides=stride, activation="relu", precision="highest")
        outputs.append(x)
    return outputs


@jax.jit
def update(
    kernels: list[jax.Array], cached: list[jax.Array], x: jax.Array, changed: jax.Array
) -> tuple[jax.Array, list[jax.Array]]:
    """The last features of ``x``, from those of an image that differs only where ``changed``."""
    masks = []
    for kernel, old, (window, stride, _) in zip(kernels, cached, LAYERS, strict=True):
        changed = rr.propagate_mask(changed, (window, window), strides=stride)
        new = rr.masked_conv(
            x, kernel, changed, strides=stride, activation="relu", precision="highest"
        )
        x = jnp.where(changed[..., None], new, old)
        masks.append(changed)
    return x, masks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", default="masks.png", help="where to save the picture")
    output = parser.parse_args().output

    photo = jnp.asarray(skimage.util.img_as_float32(skimage.data.chelsea()))
    edited = photo
    for eye in [(114, 172), (135, 318)]:
        edited = edited.at[*skimage.draw.disk(eye, 30), 0].multiply(0.3)

    kernels, channels = [], 3
    for seed, (window, _, width) in enumerate(LAYERS):
        shape, channels = (window, window, channels, width), width
        kernels.append(jax.nn.initializers.he_normal()(jax.random.key(seed), shape))

    cached = features(kernels, photo)
    updated, masks = update(kernels, cached, edited, (edited != photo).any(-1))
    titles = [f"Layer {i}: {mask.mean():.1%} of the outputs" for i, mask in enumerate(masks, 1)]
    wanted = features(kernels, edited)[-1]
    print(*titles, sep="\n")
    print(f"The edit moves the last features by up to {abs(wanted - cached[-1]).max():.1e}")
    print(f"The update differs from a full pass by up to {abs(wanted - updated).max():.1e}")

    panels = {"Edited": edited, **dict(zip(titles, masks, strict=True))}
    figure = matplotlib.figure.Figure(figsize=(16, 2.6), layout="constrained")
    for axes, (title, picture) in zip(figure.subplots(1, 5), panels.items(), strict=True):
        axes.imshow(picture, cmap="gray")
        axes.set_title(title)
        axes.set_axis_off()
    figure.savefig(output)
    print(f"Saved {output}")


if __name__ == "__main__":
    main()
