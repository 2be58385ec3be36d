"""Checks derivatives against finite differences, on a patch of a photograph in float64.

The photograph is NASA's portrait of Eileen Collins (public domain), which scikit-image ships.
"""

import jax
import jax.numpy as jnp
import skimage
from jax.test_util import check_grads

import jax_rrconv as rr


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    patch = skimage.util.img_as_float64(skimage.data.astronaut()[90:114, 190:214])
    superpixels = skimage.segmentation.slic(patch, n_segments=6)
    kernel = jax.random.normal(jax.random.key(0), (5, 5, 3, 8)) / 5

    @jax.jit
    def layer(x: jax.Array, kernel: jax.Array, bias: jax.Array) -> jax.Array:
        return rr.region_conv(x, kernel, superpixels, bias=bias, activation="gelu")

    operands = (patch, kernel, jnp.linspace(-1, 1, 8))
    print(rr.explain(layer, *operands), end="\n\n")
    check_grads(layer, operands, order=2, modes=("fwd", "rev"))
    print("First and second derivatives match finite differences, in forward and reverse mode")

    inside = superpixels == superpixels[12, 12]
    gradient = jax.grad(lambda x: layer(x, *operands[1:])[inside].sum())(patch)
    print(
        f"The largest gradient of one superpixel's outputs is {abs(gradient[inside]).max():.2f} "
        f"inside it and {abs(gradient[~inside]).max()} outside"
    )


if __name__ == "__main__":
    main()
