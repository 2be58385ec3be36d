"""The checks must fail where they should."""

import numpy as np
import pytest

from tests.support.tolerance import assert_close, assert_trees_close


@pytest.mark.parametrize(
    "check",
    [assert_trees_close, lambda a, b: assert_close(a, b, np.abs(b), 9)],
    ids=["tree", "sum"],
)
@pytest.mark.parametrize("extreme", [np.inf, -np.inf, np.nan])
def test_a_value_that_is_not_finite_excuses_nothing(check, extreme):
    wanted = np.array([extreme, 1.0])
    check(np.float32(wanted), wanted)
    for wrong in ([extreme, 2], [1e30, 1], [np.inf if extreme < 0 else -np.inf, 1]):
        with pytest.raises(AssertionError):
            check(np.float32(wrong), wanted)
