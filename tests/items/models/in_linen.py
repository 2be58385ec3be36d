"""A ResNet and a Conformer in Flax Linen."""

from functools import partial

import jax
import jax.numpy as jnp
from flax import linen as nn

from tests.items.models import random_like


class Bottleneck(nn.Module):
    filters: int
    strides: int

    @nn.compact
    def __call__(self, x):
        conv = partial(nn.Conv, use_bias=False)
        norm = partial(nn.BatchNorm, use_running_average=True)
        y = nn.relu(norm()(conv(self.filters, (1, 1))(x)))
        y = nn.relu(norm()(conv(self.filters, (3, 3), self.strides)(y)))
        y = norm()(conv(self.filters * 2, (1, 1))(y))
        if x.shape != y.shape:
            x = norm()(conv(self.filters * 2, (1, 1), self.strides)(x))
        return nn.relu(x + y)


class ResNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Conv(8, (7, 7), (2, 2), padding=[(3, 3), (3, 3)], use_bias=False)(x)
        x = nn.relu(nn.GroupNorm(2)(x))
        x = nn.max_pool(x, (3, 3), strides=(2, 2), padding="SAME")
        for filters, strides in (4, 1), (8, 2):
            x = Bottleneck(filters, strides)(x)
        return nn.Dense(5)(jnp.mean(x, axis=(1, 2)))


def sinusoids(length, width):
    angles = jnp.arange(length)[:, None] * jnp.exp(-jnp.arange(0, width, 2) * jnp.log(1e4) / width)
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)


class ConformerBlock(nn.Module):
    @nn.compact
    def __call__(self, x):
        width = x.shape[-1]
        feed_forward = lambda x: nn.Dense(width)(nn.swish(nn.Dense(2 * width)(nn.LayerNorm()(x))))
        x += 0.5 * feed_forward(x)
        x += nn.MultiHeadDotProductAttention(num_heads=2)(nn.LayerNorm()(x))
        y = nn.glu(nn.Conv(2 * width, (1,))(nn.LayerNorm()(x)))
        y = nn.Conv(width, (7,), feature_group_count=width)(y)
        y = nn.Conv(width, (1,))(nn.swish(nn.GroupNorm(1)(y)))
        x += nn.Dropout(0.1, deterministic=True)(y)
        return nn.LayerNorm()(x + 0.5 * feed_forward(x))


class Conformer(nn.Module):
    """From a spectrogram, ``(batch, time, mels)``, to each frame's log-probabilities."""

    @nn.compact
    def __call__(self, x):
        x = x[..., None]
        for _ in range(2):
            x = nn.relu(nn.Conv(4, (3, 3), strides=2, padding="VALID")(x))
        batch, time, mels, channels = x.shape
        x = nn.Dense(8)(x.reshape(batch, time, mels * channels))
        x = ConformerBlock()(x + sinusoids(time, 8)[None])
        return nn.log_softmax(nn.Dense(5)(x))


def _built(model, shape):
    variables = random_like(jax.eval_shape(model.init, jax.random.key(0), jnp.zeros((1, *shape))))
    return variables, lambda variables, item: model.apply(variables, item[None])[0]


def resnet():
    return _built(ResNet(), (16, 16, 3))


def conformer():
    return _built(Conformer(), (16, 12))
