"""Transcribes WAV files of English speech, of any lengths, with the whole of wav2vec 2.0.

The weights are Meta's facebook/wav2vec2-base-960h (Apache-2.0), from Hugging Face. Padding would
change this model's answers: it normalises over time, and attends over the whole clip.
"""

import argparse
import functools
import itertools
import json
import pathlib

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
import scipy.io.wavfile
import scipy.signal
from jax import lax

import jax_rrconv as rr

MODEL = "facebook/wav2vec2-base-960h"
RATE = 16_000
STRIDES = (5, 2, 2, 2, 2, 2, 2)
LAYERS, HEADS, GROUPS = 12, 12, 16

gelu = functools.partial(jax.nn.gelu, approximate=False)
conv = functools.partial(lax.conv_general_dilated, dimension_numbers=("NWC", "OIW", "NWC"))


def wav2vec2(weights: dict[str, jax.Array], samples: jax.Array) -> jax.Array:
    """One clip's logits, (frames, letters). Nothing here knows of packing."""

    def dense(name: str, x: jax.Array) -> jax.Array:
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def norm(name: str, x: jax.Array, axis: int = -1) -> jax.Array:
        x = (x - x.mean(axis, keepdims=True)) * lax.rsqrt(x.var(axis, keepdims=True) + 1e-5)
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    x = ((samples - samples.mean()) * lax.rsqrt(samples.var() + 1e-7))[None, :, None]
    for index, stride in enumerate(STRIDES):
        layer = f"feature_extractor.conv_layers.{index}"
        x = conv(x, weights[f"{layer}.conv.weight"], (stride,), "VALID")
        x = gelu(norm(f"{layer}.layer_norm", x, axis=1) if index == 0 else x)
    x = dense("feature_projection.projection", norm("feature_projection.layer_norm", x))

    gain, kernel, bias = (
        weights[f"encoder.pos_conv_embed.conv.{name}"] for name in ("weight_g", "weight_v", "bias")
    )
    kernel *= gain / jnp.linalg.norm(kernel, axis=(0, 1))
    positions = conv(x, kernel, (1,), [(64, 63)], feature_group_count=GROUPS) + bias
    x = norm("encoder.layer_norm", x + gelu(positions))

    for layer in (f"encoder.layers.{index}" for index in range(LAYERS)):
        heads = (dense(f"{layer}.attention.{part}_proj", x) for part in "qkv")
        query, key, value = (part.reshape(*x.shape[:2], HEADS, -1) for part in heads)
        mixed = jax.nn.dot_product_attention(query, key, value).reshape(x.shape)
        x = norm(f"{layer}.layer_norm", x + dense(f"{layer}.attention.out_proj", mixed))
        hidden = gelu(dense(f"{layer}.feed_forward.intermediate_dense", x))
        x += dense(f"{layer}.feed_forward.output_dense", hidden)
        x = norm(f"{layer}.final_layer_norm", x)
    return dense("lm_head", x[0])


def load_weights() -> dict[str, jax.Array]:
    stored = safetensors.numpy.load_file(
        huggingface_hub.hf_hub_download(MODEL, "model.safetensors")
    )
    return {name.removeprefix("wav2vec2."): jnp.asarray(array) for name, array in stored.items()}


def read(file: pathlib.Path) -> np.ndarray:
    """One channel at 16 kHz, from -1 to 1."""
    rate, samples = scipy.io.wavfile.read(file)
    scale = 1 if samples.dtype.kind == "f" else 2.0 ** (8 * samples.itemsize - 1)
    mono = samples.reshape(len(samples), -1).mean(1) / scale
    return scipy.signal.resample_poly(mono, RATE, rate).astype(np.float32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=pathlib.Path)
    files = parser.parse_args().files
    clips = [read(file) for file in files]

    vocabulary = pathlib.Path(huggingface_hub.hf_hub_download(MODEL, "vocab.json")).read_text()
    letters = {index: letter for letter, index in json.loads(vocabulary).items()}
    results = rr.map_items(functools.partial(wav2vec2, load_weights()), clips)

    for file, clip, logits in zip(files, clips, results, strict=True):
        # A letter lasts for a run of frames, and <pad> stands between letters.
        text = "".join(letters[index] for index, _ in itertools.groupby(logits.argmax(-1)))
        words = text.replace("<pad>", "").replace("|", " ").strip()
        print(f"{file.name}, {len(clip) / RATE:.1f} s: {words}")


if __name__ == "__main__":
    main()
