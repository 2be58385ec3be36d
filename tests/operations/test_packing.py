"""Labels from lengths, cumulative lengths and positions."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_rrconv as rr

LENGTHS = np.array([[5, 1, 2, 0], [0, 3, 0, 7]])
LABELS = [[0, 0, 0, 0, 0, 1, 2, 2, -1, -1], [1, 1, 1, 3, 3, 3, 3, 3, 3, 3]]
CUMULATIVE = np.pad(LENGTHS.cumsum(1), ((0, 0), (1, 0)))


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit, jax.vmap])
@pytest.mark.parametrize(
    ("function", "rows"),
    [(rr.regions_from_lengths, LENGTHS), (rr.regions_from_cumulative_lengths, CUMULATIVE)],
)
def test_lengths(function, rows, transform):
    labels = transform(partial(function, size=10))(rows.astype(np.uint8))
    assert labels.dtype == jnp.int32 and labels.tolist() == LABELS


def test_narrow_lengths_do_not_overflow():
    labels = jax.jit(partial(rr.regions_from_lengths, size=300))(np.array([100, 100, 99], np.int8))
    assert np.bincount(labels + 1).tolist() == [1, 100, 100, 99]


def test_no_documents():
    assert rr.regions_from_lengths([], 2, pad_label=0).tolist() == [0, 0]


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_positions(transform):
    positions = np.array([[7, 8, 0, 1, 0, 0], [1, 2, 4, 1, 1, 2]], np.uint8)
    labels = transform(rr.regions_from_positions)(positions)
    assert labels.tolist() == [[0, 0, 1, 1, 2, 3], [0, 0, 0, 1, 2, 2]]


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
@pytest.mark.parametrize(
    ("positions", "labels"),
    [
        ([-1, -1, 0, 1], [-1, -1, 0, 0]),
        ([-3, -2, -1, 4], [-1, -1, -1, 0]),
        ([0, 1, -1, 0, 1, -1], [0, 0, -1, 1, 1, -1]),
        ([0, -1, 1, -1, -1, 1], [0, -1, 0, -1, -1, 1]),
        ([], []),
    ],
    ids=str,
)
def test_padding_joins_no_document(positions, labels, transform):
    result = transform(rr.regions_from_positions)(np.array(positions, np.int8))
    assert result.dtype == jnp.int32 and result.tolist() == labels


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rr.regions_from_lengths([3, -1], 9), "gives a document the length -1"),
        (lambda: rr.regions_from_lengths(jnp.array([3, 7]), 9), "10 tokens, more than size=9"),
        (lambda: rr.regions_from_lengths([1.5], 9), "lengths must hold integers"),
        (lambda: rr.regions_from_lengths(3, 9), "lengths is a scalar"),
        (lambda: rr.regions_from_lengths([3], -1), "size=-1"),
        (lambda: rr.regions_from_lengths([3, 1], 9, pad_label=0), "pad_label=0"),
        (lambda: jax.jit(rr.regions_from_lengths)([3], 9), "size must be known while tracing"),
        (lambda: rr.regions_from_cumulative_lengths([3, 5], 9), "must start with 0"),
        (lambda: rr.regions_from_cumulative_lengths([0, 5, 3], 9), "the length -2"),
        (lambda: rr.regions_from_positions([0.0]), "positions must hold integers"),
    ],
)
def test_errors(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
