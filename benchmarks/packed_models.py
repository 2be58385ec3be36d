"""Ordinary Flax models, in bfloat16 with float32 parameters. None knows of packing."""

import sys
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

CLASSES = 1000


class Model(nn.Module):
    dtype: Any = jnp.bfloat16
    most_blocks: int = sys.maxsize  # in a stage
    thinning: int = 1  # divides every width

    def stages(self, widths: tuple[int, ...], depths: tuple[int, ...]) -> list[tuple[int, int]]:
        pairs = zip(widths, depths, strict=True)
        return [(width // self.thinning, min(depth, self.most_blocks)) for width, depth in pairs]


class ResNet50(Model):
    """With SAME padding, and batch norm with running statistics or else group norm."""

    has_group_norm: bool = False

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        def layer(x: jax.Array, width: int, window: int, stride: int = 1) -> jax.Array:
            x = nn.Conv(width, (window, window), stride, use_bias=False, dtype=self.dtype)(x)
            if self.has_group_norm:
                return nn.GroupNorm(32 // self.thinning, dtype=self.dtype)(x)
            return nn.BatchNorm(use_running_average=True, dtype=self.dtype)(x)

        x = nn.max_pool(nn.relu(layer(x, 64 // self.thinning, 7, 2)), (3, 3), (2, 2), "SAME")
        for stage, (width, blocks) in enumerate(self.stages((64, 128, 256, 512), (3, 4, 6, 3))):
            for block in range(blocks):
                stride = 2 if stage and not block else 1
                y = nn.relu(layer(nn.relu(layer(x, width, 1)), width, 3, stride))
                shortcut = x if block else layer(x, 4 * width, 1, stride)
                x = nn.relu(shortcut + layer(y, 4 * width, 1))
        return nn.Dense(CLASSES, dtype=self.dtype)(x.mean((1, 2)))


class GlobalResponseNorm(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        scale = self.param("scale", nn.initializers.zeros, x.shape[-1:])
        bias = self.param("bias", nn.initializers.zeros, x.shape[-1:])
        norms = jnp.sqrt(jnp.square(x.astype(jnp.float32)).sum((1, 2), keepdims=True) + 1e-6)
        response = norms / (norms.mean(-1, keepdims=True) + 1e-6)
        return (scale * (x * response) + bias + x).astype(x.dtype)


class ConvNeXtV2Tiny(Model):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        conv, dense = partial(nn.Conv, dtype=self.dtype), partial(nn.Dense, dtype=self.dtype)
        norm = partial(nn.LayerNorm, dtype=self.dtype)
        for stage, (width, blocks) in enumerate(self.stages((96, 192, 384, 768), (3, 3, 9, 3))):
            if stage:
                x = conv(width, (2, 2), 2, "VALID")(norm()(x))
            else:
                x = norm()(conv(width, (4, 4), 4, "VALID")(x))
            for _ in range(blocks):
                y = norm()(conv(width, (7, 7), feature_group_count=width)(x))
                x += dense(width)(GlobalResponseNorm()(nn.gelu(dense(4 * width)(y))))
        return dense(CLASSES)(norm()(x.mean((1, 2))))


class Wav2Vec2(Model):
    """Its seven strided layers, with a norm over time, and its convolution for positions."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        width, conv = 512 // self.thinning, partial(nn.Conv, dtype=self.dtype)
        for index, (window, stride) in enumerate([(10, 5), *[(3, 2)] * 4, *[(2, 2)] * 2]):
            x = conv(width, (window,), stride, "VALID", use_bias=False)(x)
            x = nn.gelu(x if index else nn.GroupNorm(width, dtype=self.dtype)(x))
        x = nn.LayerNorm(dtype=self.dtype)(x)
        x += nn.gelu(conv(width, (128,), feature_group_count=4)(x))
        return nn.Dense(CLASSES, dtype=self.dtype)(x.mean(1))
