"""Ordinary models under per_item have the values and gradients of their separate calls."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_rrconv as rr

PICTURES = [(21, 18, 3), (16, 27, 3)]
# For each model: its items' shapes, and how to pack them.
MODELS = {
    "linen.resnet": (PICTURES, {"shape": (1, 32, 64), "align": 8}),
    "linen.conformer": ([(23, 12), (34, 12)], {"shape": (1, 72), "align": 4}),
    "nnx.unet": ([(8, 12, 3), (12, 4, 3)], {"shape": (1, 16, 24), "align": 4, "multiple_of": 4}),
    "nnx.masked_autoencoder": (
        [(8, 16, 4), (12, 8, 4)],
        {"shape": (1, 16, 32), "align": 4, "multiple_of": 4},
    ),
    "equinox.codec": (
        [(1, 36), (1, 54)],
        {"shape": (1, 144), "align": 6, "gap": 12, "multiple_of": 6, "spatial_axes": 1},
    ),
    "equinox.resnet": (
        [(3, 21, 18), (3, 16, 27)],
        {"shape": (1, 32, 64), "align": 8, "spatial_axes": (1, 2)},
    ),
    "keras.efficientnet": (PICTURES, {"shape": (1, 40, 80), "align": 4, "gap": 8}),
    "keras.unet": ([(8, 12, 3), (12, 4, 3)], {"shape": (1, 16, 24), "align": 4, "multiple_of": 4}),
}


@pytest.fixture(autouse=True)
def as_users_have_it(monkeypatch, tmp_path):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    with jax.numpy_rank_promotion("allow"):
        yield


def build(name):
    library, model = name.split(".")
    pytest.importorskip(
        f"flax.{library}" if library in ("linen", "nnx") else library, exc_type=ImportError
    )
    return getattr(__import__(f"tests.items.models.in_{library}", fromlist=[model]), model)()


def with_loss(apply):
    def loss(params, item):
        result = apply(params, item)
        return sum(jnp.sin(leaf).sum() for leaf in jax.tree.leaves(result)), result

    return loss


def result_of(results, index):
    pick = lambda leaf: (rr.unpack(leaf) if isinstance(leaf, rr.Packed) else leaf)[index]
    return jax.tree.map(pick, results, is_leaf=lambda leaf: isinstance(leaf, rr.Packed))


def assert_close(got, wanted):
    scale = max(np.abs(leaf).max() for leaf in jax.tree.leaves(wanted))
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=2e-5 * scale, strict=True)


@pytest.mark.parametrize("name", MODELS)
def test_a_model_equals_its_separate_calls(name):
    (shapes, layout), (params, apply) = MODELS[name], build(name)
    rng, loss = np.random.default_rng(0), with_loss(apply)
    items = [rng.standard_normal(shape, np.float32) for shape in shapes]
    # XLA's GPU compiler aborts on one of the unpacked models.
    with jax.default_device(jax.devices("cpu")[0]):
        alone = [jax.jit(jax.grad(loss, has_aux=True))(params, item) for item in items]

    def total(params, packed):
        losses, results = rr.per_item(loss)(params, packed)
        return losses.sum(), results

    step = jax.jit(jax.grad(total, has_aux=True))
    gradients, results = step(params, rr.pack(items, max_items=3, **layout))
    for index, (_, wanted) in enumerate(alone):
        assert_close(result_of(results, index), wanted)
    assert_close(gradients, jax.tree.map(lambda *parts: sum(parts), *(g for g, _ in alone)))

    _, spoilt = step(params, rr.pack([items[0], items[1] * np.nan], max_items=3, **layout))
    jax.tree.map(np.testing.assert_array_equal, result_of(spoilt, 0), result_of(results, 0))
