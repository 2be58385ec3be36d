"""An audio codec and a ResNet in Equinox, which has channels first and no batch axis."""

import equinox as eqx
import jax
import jax.numpy as jnp

from tests.items.models import random_like


class ResidualUnit(eqx.Module):
    alpha: jax.Array
    dilated: eqx.nn.Conv1d
    pointwise: eqx.nn.Conv1d

    def __init__(self, width, dilation, key):
        self.alpha = jnp.ones((width, 1))
        self.dilated = eqx.nn.Conv1d(
            width, width, 3, dilation=dilation, padding=dilation, padding_mode="REFLECT", key=key
        )
        self.pointwise = eqx.nn.Conv1d(width, width, 1, key=key)

    def __call__(self, x, key=None):
        snake = x + jnp.sin(self.alpha * x) ** 2 / self.alpha
        return x + self.pointwise(jax.nn.elu(self.dilated(snake)))


class Codec(eqx.Module):
    encoder: eqx.nn.Sequential
    codebooks: jax.Array
    decoder: eqx.nn.Sequential

    def __init__(self, key):
        conv, up = eqx.nn.Conv1d, eqx.nn.ConvTranspose1d
        self.encoder = eqx.nn.Sequential(
            [
                conv(1, 4, 7, padding=((6, 0),), key=key),
                ResidualUnit(4, 3, key),
                conv(4, 6, 4, stride=2, padding=1, key=key),
                eqx.nn.GroupNorm(1, 6),
                conv(6, 6, 6, stride=3, padding=((3, 0),), key=key),
            ]
        )
        self.codebooks = jnp.zeros((2, 16, 6))
        self.decoder = eqx.nn.Sequential(
            [
                up(6, 6, 6, stride=3, padding=2, output_padding=1, key=key),
                ResidualUnit(6, 1, key),
                up(6, 1, 4, stride=2, padding=1, key=key),
            ]
        )

    def __call__(self, audio):
        loudness = jnp.sqrt(jnp.mean(audio**2))
        latents = self.encoder(audio / loudness).T

        def quantize(residual, codebook):
            codes = jnp.argmin(jnp.sum((residual[:, None] - codebook[None]) ** 2, -1), -1)
            return residual - codebook[codes], codes

        residual, codes = jax.lax.scan(quantize, latents, self.codebooks)
        decoded = jnp.tanh(self.decoder((latents - jax.lax.stop_gradient(residual)).T)) * loudness
        return decoded, codes, jnp.abs(decoded - audio).mean() + jnp.mean(residual**2)


class ResNet(eqx.Module):
    """With PyTorch's padding."""

    stem: eqx.nn.Sequential
    branch: eqx.nn.Sequential
    shortcut: eqx.nn.Conv2d
    head: eqx.nn.Linear

    def __init__(self, key):
        conv, relu = eqx.nn.Conv2d, eqx.nn.Lambda(jax.nn.relu)
        self.stem = eqx.nn.Sequential(
            [conv(3, 4, 7, 2, 3, key=key), eqx.nn.GroupNorm(2, 4), relu, eqx.nn.MaxPool2d(3, 2, 1)]
        )
        self.branch = eqx.nn.Sequential(
            [conv(4, 8, 3, 2, 1, key=key), relu, conv(8, 8, 3, padding="SAME", key=key)]
        )
        self.shortcut = conv(4, 8, 1, 2, key=key)
        self.head = eqx.nn.Linear(8, 5, key=key)

    def __call__(self, x):
        x = self.stem(x)
        return self.head(jax.nn.relu(self.shortcut(x) + self.branch(x)).mean((1, 2)))


def _built(cls):
    shapes = eqx.filter_eval_shape(cls, jax.random.key(0))
    params, rest = eqx.partition(shapes, lambda leaf: isinstance(leaf, jax.ShapeDtypeStruct))
    return random_like(params), lambda params, item: eqx.combine(params, rest)(item)


def codec():
    return _built(Codec)


def resnet():
    return _built(ResNet)
