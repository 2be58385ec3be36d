"""Ordinary models in tiny sizes, written as their users write them. None knows of packing.

Each public function of these modules gives a model's parameters, and ``apply(params, item)``.
"""

import jax
import numpy as np


def random_like(tree):
    """Parameters as after training: no bias is 0 and no scale is 1. Vectors suit variances too."""
    rng = np.random.default_rng(0)

    def draw(leaf):
        if np.squeeze(np.empty(leaf.shape)).ndim <= 1:
            return rng.uniform(0.2, 1, leaf.shape).astype(leaf.dtype)
        return rng.normal(0, (max(leaf.shape) / leaf.size) ** 0.5, leaf.shape).astype(leaf.dtype)

    return jax.tree.map(draw, tree)
