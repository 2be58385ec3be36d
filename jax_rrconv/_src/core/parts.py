"""What a token mixer does last: it cuts its channels into parts, and gives heads unit length."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_rrconv._src.core.spec import Shaped, accumulator


@dataclasses.dataclass(frozen=True)
class Parts:
    """The default is one part, left as it is."""

    cuts: tuple[int, ...] = ()  # the first channel of each part after the first
    heads: tuple[int, ...] = (0,)  # for each part the channels of a head, or 0 to leave it
    epsilon: float = 0.0

    def sizes(self, channels: int) -> list[int]:
        return np.diff([0, *self.cuts, channels]).tolist()

    def roles(self, first: str) -> list[str]:
        """Those of the results, or of their cotangents."""
        return [f"{first}{index or ''}" for index in range(len(self.heads))]

    def types(self, x: Any, channels: int) -> list[Any]:
        shapes = ((*x.shape[:-1], size) for size in self.sizes(channels))
        return [x.update(shape=shape, weak_type=False) for shape in shapes]

    def independent_groups(self, arrays: Mapping[str, Shaped]) -> int:
        """Into how many equal runs the channels fall that can each be mixed by themselves."""
        channels = arrays["kernel"].shape[-1]
        heads = arrays["token_kernel"].shape[-1] if "token_kernel" in arrays else channels
        return 1 if self.cuts else math.gcd(heads, channels // (self.heads[0] or 1))

    def finish(self, y: jax.Array) -> list[jax.Array]:
        pairs = zip(lax.split(y, self.sizes(y.shape[-1]), y.ndim - 1), self.heads, strict=True)
        return [self._normalized(part, head) if head else part for part, head in pairs]

    def _normalized(self, part: jax.Array, head: int) -> jax.Array:
        shape = *part.shape[:-1], part.shape[-1] // head, head
        heads = part.reshape(shape).astype(accumulator(part.dtype))
        heads *= lax.rsqrt(jnp.square(heads).sum(-1, keepdims=True) + self.epsilon)
        return heads.reshape(part.shape).astype(part.dtype)


WHOLE = Parts()
