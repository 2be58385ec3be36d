"""Classifies photographs at their own sizes, on one canvas, with a pretrained ResNet-18.

The weights are Ross Wightman's timm/resnet18.a1_in1k (Apache-2.0), from Hugging Face. The default
photographs come with scikit-image: a cat by Stefan van der Walt and a cup by Rachel Michetti (CC0),
a rocket by SpaceX (public domain), and a motorcycle from the Middlebury stereo benchmark.
"""

import argparse
import pathlib

import huggingface_hub
import jax
import jax.numpy as jnp
import matplotlib.figure
import numpy as np
import PIL.Image
import safetensors.numpy
import skimage
from jax import lax

import jax_rrconv as rr

MODEL = "timm/resnet18.a1_in1k"
MEAN, SPREAD = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
STRIDE = 32  # of the whole network
PHOTOGRAPHS = ("chelsea.png", "coffee.png", "rocket.jpg", "motorcycle_left.png")


def resnet18(weights: dict[str, jax.Array], photograph: jax.Array) -> jax.Array:
    """The logits of one (height, width, 3) array of bytes. Nothing here knows of packing."""

    def layer(x: jax.Array, conv: str, norm: str, stride: int) -> jax.Array:
        kernel = weights[f"{conv}.weight"]
        padding = [(kernel.shape[-1] // 2,) * 2] * 2
        x = lax.conv_general_dilated(
            x, kernel, (stride, stride), padding, dimension_numbers=("NHWC", "OIHW", "NHWC")
        )
        x = (x - weights[f"{norm}.running_mean"]) * lax.rsqrt(weights[f"{norm}.running_var"] + 1e-5)
        return x * weights[f"{norm}.weight"] + weights[f"{norm}.bias"]

    x = jax.nn.relu(layer((photograph[None] / 255 - MEAN) / SPREAD, "conv1", "bn1", 2))
    border = [(0, 0), (1, 1), (1, 1), (0, 0)]
    x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), border)
    for block in (f"layer{stage}.{index}" for stage in (1, 2, 3, 4) for index in (0, 1)):
        stride = 2 if f"{block}.downsample.0.weight" in weights else 1
        y = jax.nn.relu(layer(x, f"{block}.conv1", f"{block}.bn1", stride))
        if stride == 2:
            x = layer(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = jax.nn.relu(x + layer(y, f"{block}.conv2", f"{block}.bn2", 1))
    return weights["fc.weight"] @ x.mean((0, 1, 2)) + weights["fc.bias"]


def draw(packed: rr.Packed, captions: list[str], output: str) -> None:
    rows, height, width, _ = packed.values.shape
    figure = matplotlib.figure.Figure(figsize=(10, 10 * rows * height / width), layout="tight")
    panels = figure.subplots(rows, squeeze=False)[:, 0]
    for axes, row in zip(panels, packed.values, strict=True):
        axes.imshow(row)
        axes.set_axis_off()
    for (row, top, left), caption in zip(packed.origins, captions, strict=True):
        panels[row].text(left + 12, top + 12, caption, va="top", size=14, backgroundcolor="white")
    figure.savefig(output)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    samples = [pathlib.Path(skimage.data.data_dir, name) for name in PHOTOGRAPHS]
    parser.add_argument("files", nargs="*", type=pathlib.Path, default=samples)
    parser.add_argument("--canvas", nargs=3, type=int, default=(1, 960, 1280), help="rows, size")
    parser.add_argument("--output", default="classified.png", help="where to save the picture")
    args = parser.parse_args()

    path = huggingface_hub.hf_hub_download(MODEL, "model.safetensors")
    weights = jax.device_put(safetensors.numpy.load_file(path))
    lines = pathlib.Path(__file__).with_name("imagenet_classes.txt").read_text().splitlines()
    classes = [line for line in lines if not line.startswith("#")]
    photographs = [np.asarray(PIL.Image.open(file).convert("RGB")) for file in args.files]

    packed = rr.pack(photographs, args.canvas, align=STRIDE)
    logits = jax.jit(rr.per_item(resnet18))(weights, packed)

    captions = [classes[index] for index in logits.argmax(-1)]
    for file, (height, width), caption in zip(args.files, packed.sizes, captions, strict=True):
        print(f"{file.name}, {width}x{height}: {caption}")
    error = jnp.abs(logits[0] - jax.jit(resnet18)(weights, photographs[0])).max()
    print(f"The first photograph's logits differ from its own call by {error:.1e}")
    draw(packed, captions, args.output)
    print(f"Saved {args.output}")


if __name__ == "__main__":
    main()
