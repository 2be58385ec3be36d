"""A diffusion model's U-Net and a convolutional masked autoencoder in Flax NNX."""

import jax
import jax.numpy as jnp
from flax import nnx

from tests.items.models import random_like


class ResBlock(nnx.Module):
    def __init__(self, inputs, outputs, rngs):
        self.norm1 = nnx.GroupNorm(inputs, 2, rngs=rngs)
        self.conv1 = nnx.Conv(inputs, outputs, (3, 3), rngs=rngs)
        self.time = nnx.Linear(4, 2 * outputs, rngs=rngs)
        self.norm2 = nnx.GroupNorm(outputs, 2, rngs=rngs)
        self.conv2 = nnx.Conv(outputs, outputs, (3, 3), rngs=rngs)
        self.skip = nnx.Conv(inputs, outputs, (1, 1), rngs=rngs)

    def __call__(self, x, time):
        h = self.conv1(nnx.silu(self.norm1(x)))
        scale, shift = jnp.split(self.time(time)[:, None, None, :], 2, axis=-1)
        return self.skip(x) + self.conv2(nnx.silu(self.norm2(h) * (1 + scale) + shift))


class UNet(nnx.Module):
    def __init__(self, rngs):
        self.stem = nnx.Conv(3, 4, (3, 3), rngs=rngs)
        self.encode = ResBlock(4, 4, rngs)
        self.down = nnx.Conv(4, 8, (3, 3), strides=2, rngs=rngs)
        self.norm = nnx.GroupNorm(8, 2, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 8, decode=False, rngs=rngs)
        self.up = nnx.ConvTranspose(16, 4, (4, 4), strides=2, rngs=rngs)
        self.decode = ResBlock(8, 4, rngs)
        self.head = nnx.Conv(4, 3, (3, 3), rngs=rngs)

    def __call__(self, x, t):
        time = jnp.sin(t[:, None] * jnp.arange(1.0, 5.0)[None])
        fine = self.encode(self.stem(x), time)
        middle = self.down(fine)
        h = nnx.avg_pool(middle, (2, 2), strides=(2, 2))
        b, height, width, c = h.shape
        h += self.attention(self.norm(h).reshape(b, height * width, c)).reshape(h.shape)
        h = jax.image.resize(h, (b, 2 * height, 2 * width, c), "nearest")
        h = self.up(jnp.concatenate([h, middle], axis=-1))
        return self.head(self.decode(jnp.concatenate([h, fine], axis=-1), time))


class ConvNeXtV2Block(nnx.Module):
    def __init__(self, width, rngs):
        self.mix = nnx.Conv(width, width, (7, 7), feature_group_count=width, rngs=rngs)
        self.norm = nnx.LayerNorm(width, rngs=rngs)
        self.expand = nnx.Linear(width, 2 * width, rngs=rngs)
        self.gamma, self.beta = nnx.Param(jnp.zeros(2 * width)), nnx.Param(jnp.zeros(2 * width))
        self.project = nnx.Linear(2 * width, width, rngs=rngs)

    def __call__(self, x, visible=1.0):
        h = nnx.gelu(self.expand(self.norm(self.mix(x * visible) * visible)))
        response = jnp.linalg.norm(h * visible, axis=(1, 2), keepdims=True)
        h += self.gamma * h * response / (response.mean(-1, keepdims=True) + 1e-6) + self.beta
        return x + self.project(h)


class MaskedAutoencoder(nnx.Module):
    """Hides the patches where noise is low, and gives its loss on those and its reconstruction."""

    patch = 4

    def __init__(self, rngs):
        self.stem = nnx.Conv(3, 4, (2, 2), strides=2, padding="VALID", rngs=rngs)
        self.fine = ConvNeXtV2Block(4, rngs)
        self.down = nnx.Conv(4, 8, (2, 2), strides=2, padding="VALID", rngs=rngs)
        self.mask_token = nnx.Param(jnp.zeros((1, 1, 1, 8)))
        self.decoder = ConvNeXtV2Block(8, rngs)
        self.head = nnx.Linear(8, self.patch**2 * 3, rngs=rngs)

    def __call__(self, images, noise):
        p, (b, height, width, c) = self.patch, images.shape
        hidden = (noise[:, ::p, ::p] < 0).astype(images.dtype)
        visible = 1 - hidden.repeat(2, axis=1).repeat(2, axis=2)
        x = self.down(self.fine(self.stem(images), visible))
        predicted = self.head(self.decoder(x * (1 - hidden) + self.mask_token * hidden))

        patches = images.reshape(b, height // p, p, width // p, p, c)
        target = jnp.einsum("nhpwqc->nhwpqc", patches).reshape(predicted.shape)
        mean, variance = target.mean(-1, keepdims=True), target.var(-1, keepdims=True)
        errors = jnp.square(predicted - (target - mean) / jnp.sqrt(variance + 1e-6))
        loss = (errors.mean(-1, keepdims=True) * hidden).sum() / jnp.maximum(hidden.sum(), 1)
        pixels = predicted.reshape(b, height // p, width // p, p, p, c).transpose(0, 1, 3, 2, 4, 5)
        return loss, pixels.reshape(images.shape)


def _built(cls):
    graph, state = nnx.split(nnx.eval_shape(lambda: cls(nnx.Rngs(0))))
    return nnx.merge(graph, random_like(state))


def unet():
    return _built(UNet), lambda model, item: model(item[None], jnp.array([0.3]))[0]


def masked_autoencoder():
    def apply(model, item):  # the fourth channel is the noise
        loss, pixels = model(item[None, ..., :3], item[None, ..., 3:])
        return {"loss": loss, "pixels": pixels[0]}

    return _built(MaskedAutoencoder), apply
