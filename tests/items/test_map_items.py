"""map_items equals a loop, and compiles once."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tqdm
from jax import lax

import jax_rrconv as rr

KERNEL = np.random.default_rng(0).standard_normal((64, 2, 3, 3), np.float32)


def model(picture):
    features = lax.conv(jnp.pad(picture, [(0, 0), (1, 2), (3, 0)])[None], KERNEL, (2, 2), "SAME")[0]
    return {"features": features - features.mean(), "rest": (features.max((1, 2)), None)}


def pictures(count):
    rng = np.random.default_rng(0)
    sizes = itertools.islice(itertools.cycle([(5, 8), (12, 7), (6, 15)]), count)
    return [rng.standard_normal((2, *size), np.float32) for size in sizes]


@pytest.fixture
def compiled():
    """Counts the programs that are compiled."""
    events = []
    listener = lambda name, *_, **__: events.extend([name] * ("backend_compile" in name))
    jax.monitoring.register_event_duration_secs_listener(listener)
    yield events
    jax.monitoring.unregister_event_duration_listener(listener)


@pytest.mark.parametrize(
    ("count", "options"),
    [(0, {}), (1, {}), (2, {"spatial_axes": (1, 2)}), (90, {}), (9, {"shape": (2, 21, 30)})],
)
def test_results_come_in_order_from_one_program(count, options, compiled):
    items = pictures(count)
    results = rr.map_items(model, iter(items), **options)
    assert len(compiled) == min(count, 1)
    close = functools.partial(np.testing.assert_allclose, atol=1e-5, strict=True)
    jax.tree.map(close, results, list(map(jax.jit(model), items)))
    assert all(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(results))


def test_only_the_axes_that_differ_are_packed():
    items = [np.ones((3, length), np.float32) for length in (2, 5)]
    assert rr.map_items(lambda x: len(x) * x.sum(), items) == [18, 45]


def test_weights_stay_out_of_the_program(monkeypatch):
    texts, jit = [], jax.jit

    def lowered_too(function):
        return lambda *args: (
            texts.append(jit(function).lower(*args).as_text()) or jit(function)(*args)
        )

    table = np.random.default_rng(0).standard_normal((2, 100_000), np.float32)
    items = [np.ones((length, 2), np.float32) for length in (2, 5)]
    monkeypatch.setattr(jax, "jit", lowered_too)
    rr.map_items(lambda x: x.sum(0) @ table, items)
    assert 0 < len(texts[0]) < table.size


def test_progress_shows_only_on_long_work(monkeypatch, capsys):
    items = [np.ones(2), np.ones(3)]
    rr.map_items(jnp.sum, items)
    assert not capsys.readouterr().err
    bar = tqdm.tqdm
    monkeypatch.setattr(tqdm, "tqdm", lambda *args, **options: bar(*args, **options | {"delay": 0}))
    rr.map_items(jnp.sum, items, progress=False)
    assert not capsys.readouterr().err
    rr.map_items(jnp.sum, items)
    assert "2/2" in capsys.readouterr().err


ERRORS = {
    "item 2, .* is too small": (lambda x: lax.reduce_window(x, 0.0, lax.add, (5,)), {}),
    "item 1 .* breaks multiple_of": (lambda x: x.reshape(-1, 2), {}),
    "item 1 .* does not fit": (jnp.sum, {"shape": (1, 8)}),
    r"spatial_axes=\(1,\)": (jnp.sum, {"spatial_axes": 1}),
}


@pytest.mark.parametrize("message", ERRORS)
def test_errors_name_the_item(message):
    fn, options = ERRORS[message]
    with pytest.raises(ValueError, match=f"map_items: {message}"):
        rr.map_items(fn, [np.ones(8), np.ones(9), np.ones(4)], **options)
