"""Checks that several operations share."""

import jax
import jax.numpy as jnp
import numpy as np

from tests.support.paths import run_on
from tests.support.tolerance import assert_trees_close


def check_exact(path, case):
    operands = case.operands(integers=True)
    wanted = case.reference.products(*operands, pad_label=case.pad_label)
    for result, sums in zip(run_on(path, case.step(path), *operands), wanted, strict=True):
        np.testing.assert_array_equal(result, sums)


def check_infinities(step, case):
    """``step`` is the case's. Each operand in turn gets two infinities."""
    *values, regions = case.operands()
    for i in range(3):
        operands = [array.copy() for array in values]
        operands[i].flat[[0, operands[i].size // 2 + 1]] = np.inf
        with np.errstate(invalid="ignore"):
            expected = case.reference.products(*operands, regions, pad_label=case.pad_label)
        for result, wanted in zip(step(*operands, regions), expected, strict=True):
            np.testing.assert_array_equal(np.isfinite(np.float32(result)), np.isfinite(wanted))


def check_vmap_against_a_loop(path, fn, examples, mapped_sets):
    """``fn`` takes one of the ``examples``, a dict of arrays; each set names those to map over."""
    jitted = jax.jit(fn)
    stack = lambda trees: jax.tree.map(lambda *leaves: np.stack(leaves), *trees)
    for mapped in mapped_sets:
        each = [examples[0] | {name: example[name] for name in mapped} for example in examples]
        operands = examples[0] | {name: stack(each)[name] for name in mapped}
        axes = {name: 0 if name in mapped else None for name in operands}
        results, wanted = run_on(path, jax.vmap(fn, (axes,)), operands), stack(map(jitted, each))
        assert_trees_close(results, wanted)


def value_and_gradients(f, operands):
    """``f(operands)``, and the gradients of a fixed function of it in the float operands."""
    floats = {name: a for name, a in operands.items() if jnp.issubdtype(a.dtype, jnp.floating)}
    y, pull = jax.vjp(lambda floats: f(operands | floats), floats)
    return y, pull(jnp.cos(y))[0]
