"""Operands and results that are slices of larger arrays, at odd offsets.

XLA's GPU compiler passes a slice by pointer if it is contiguous and a multiple of 256 bytes long.
"""

import re

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_rrconv._src.backends import native
from tests.support.cases import Case, on_all_paths, wide
from tests.support.paths import cuda_text, needs_cuda_build, run_on

_CASES = {
    "1d": Case((1, 128, 64), (4,), "sequence toeplitz strip", padding="CAUSAL"),
    "3x3": Case((1, 8, 8, 128), (3, 3), "tiny small banded strip"),
    "groups-of-8": wide((1, 8, 8, 32), (2, 2), 4),
}


@pytest.mark.parametrize(("path", "case"), on_all_paths(_CASES))
def test_slices_of_flat_arrays(path, case):
    operands = case.operands(integers=True)

    def step(*flat):
        results = case.step(path)(
            *(a[1:].reshape(operand.shape) for a, operand in zip(flat, operands, strict=True))
        )
        rooms = (jnp.zeros(result.size + 1, result.dtype) for result in results)
        return [
            lax.dynamic_update_slice(room, result.ravel(), (1,))
            for room, result in zip(rooms, results, strict=True)
        ]

    results = run_on(path, step, *(np.insert(operand, 0, 1) for operand in operands))
    for result, wanted in zip(results, case.reference.products(*operands), strict=True):
        np.testing.assert_array_equal(result, np.insert(wanted, 0, 0))


@needs_cuda_build
def test_barriers_surround_the_cuda_call():
    case = _CASES["1d"]
    x, kernel, _, regions = case.operands()
    text = cuda_text(lambda *operands: case.conv("sequence", *operands), x, kernel, regions)
    ((result, operands),) = re.findall(rf"(%\w+) = \S+ @{native.TARGET}\((.*?)\)", text)
    barriers = dict(re.findall(r"(%\w+) = stablehlo.optimization_barrier (%\w+)", text))
    assert set(operands.split(", ")) <= set(barriers) and result in barriers.values()
