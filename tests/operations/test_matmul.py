"""conv1x1_matmul."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import jax_rrconv as rr
from tests.support.checks import check_vmap_against_a_loop, value_and_gradients
from tests.support.paths import FLOAT_PATHS, compile_on, cuda_text, implementation, on_path, run_on
from tests.support.tolerance import assert_close

every_path = pytest.mark.parametrize("path", [on_path(path) for path in FLOAT_PATHS])


@pytest.mark.parametrize(
    ("sizes", "dtype", "transpose_a", "transpose_b"),
    [
        ((129, 72, 136), "bfloat16", False, False),
        ((33, 257, 17), "float16", False, True),
        ((130, 64, 64), "float32", True, False),
        ((1, 7, 1), "float32", True, True),
        ((5, 1, 9), "float32", False, False),
    ],
)
@every_path
def test_values_and_gradients(path, sizes, dtype, transpose_a, transpose_b):
    (m, k, n), rng = sizes, np.random.default_rng(0)
    a, b, dy = (rng.standard_normal(s).astype(jnp.dtype(dtype)) for s in ((m, k), (k, n), (m, n)))

    def product(a, b):
        return rr.conv1x1_matmul(
            a.T if transpose_a else a,
            b.T if transpose_b else b,
            transpose_a=transpose_a,
            transpose_b=transpose_b,
            implementation=implementation(path),
        )

    def step(a, b, dy):
        y, pull = jax.vjp(product, a, b)
        return (y, *pull(dy))

    factors = [(a, b), (dy, b.T), (a.T, dy)]
    for result, pair in zip(run_on(path, step, a, b, dy), factors, strict=True):
        left, right = map(np.float64, pair)
        assert result.dtype == dtype
        assert_close(result, left @ right, abs(left) @ abs(right), len(right))


@every_path
def test_vmap_and_second_derivatives(path):
    rng = np.random.default_rng(0)
    draw = lambda *shape: rng.standard_normal(shape, np.float32)
    examples = [{"a": draw(5, 4), "b": draw(3, 4)} for _ in range(2)]
    product = lambda m: rr.conv1x1_matmul(
        **m, transpose_b=True, implementation=implementation(path)
    )
    mapped = [("a",), ("b",), ("a", "b")]
    check_vmap_against_a_loop(path, partial(value_and_gradients, product), examples, mapped)
    check_grads(compile_on(path, product, examples[0]), examples[:1], order=2, eps=1e-2)


def test_lists_and_empty_matrices():
    assert rr.conv1x1_matmul([[1.0, 2.0]], [[3], [4]]).tolist() == [[11]]
    assert rr.conv1x1_matmul(np.ones((2, 0)), np.ones((0, 1))).tolist() == [[0], [0]]
    assert rr.conv1x1_matmul(np.ones((0, 2)), np.ones((2, 3))).shape == (0, 3)


def test_the_automatic_choice_is_one_plain_product():
    a = jax.ShapeDtypeStruct((64, 64), "bfloat16")
    text = cuda_text(rr.conv1x1_matmul, a, a)
    assert (
        text.count("dot_general") == 1 and "convolution" not in text and "custom_call" not in text
    )
