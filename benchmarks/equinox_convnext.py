"""ConvNeXt-T as Equinox users write it: one channels-first image at a time."""

import equinox as eqx
import jax

STAGES = ((96, 3), (192, 3), (384, 9), (768, 3))  # widths and depths


class ChannelNorm(eqx.Module):
    norm: eqx.nn.LayerNorm

    def __init__(self, width: int) -> None:
        self.norm = eqx.nn.LayerNorm(width)

    def __call__(self, x: jax.Array, key: None = None) -> jax.Array:
        return jax.vmap(jax.vmap(self.norm, 1, 1), 1, 1)(x)


class Block(eqx.Module):
    conv: eqx.nn.Conv2d
    norm: eqx.nn.LayerNorm
    mlp: eqx.nn.MLP
    scale: float

    def __init__(self, width: int, scale: float, key: jax.Array) -> None:
        keys = jax.random.split(key)
        self.conv = eqx.nn.Conv2d(width, width, 7, padding=3, groups=width, key=keys[0])
        self.norm = eqx.nn.LayerNorm(width)
        self.mlp = eqx.nn.MLP(width, width, 4 * width, 1, jax.nn.gelu, key=keys[1])
        self.scale = scale

    def __call__(self, x: jax.Array, key: None = None) -> jax.Array:
        pixels = self.conv(x).transpose(1, 2, 0)
        pixels = jax.vmap(jax.vmap(lambda pixel: self.mlp(self.norm(pixel))))(pixels)
        return x + self.scale * pixels.transpose(2, 0, 1)


def convnext(classes: int, most_blocks: int, scale: float, key: jax.Array) -> eqx.nn.Sequential:
    keys, layers, before = iter(jax.random.split(key, 32)), list[eqx.Module](), 3
    for width, blocks in STAGES:
        side = 4 if before == 3 else 2
        conv = eqx.nn.Conv2d(before, width, side, side, key=next(keys))
        layers += [conv, ChannelNorm(width)] if before == 3 else [ChannelNorm(before), conv]
        layers += [Block(width, scale, next(keys)) for _ in range(min(blocks, most_blocks))]
        before = width
    average = eqx.nn.Lambda(lambda x: x.mean((1, 2)))
    head = average, eqx.nn.LayerNorm(before), eqx.nn.Linear(before, classes, key=next(keys))
    return eqx.nn.Sequential([*layers, *head])  # type: ignore[list-item]
