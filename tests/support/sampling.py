"""Keeps `make test` quick: of a test's grid of parameters, it runs a sample that has every row.

A test under two `parametrize` marks with 10 and 6 rows runs 10 times, not 60. The mark `by_value`
goes further for slow tests: every value of each parameter then appears, but not every row. With
RRCONV_EXHAUSTIVE=1, which `make test-all` sets, everything runs. RRCONV_THINNING=n keeps only every
n-th of each sample.
"""

import collections
import os

import pytest

EXHAUSTIVE = os.environ.get("RRCONV_EXHAUSTIVE") == "1"
THINNING = int(os.environ.get("RRCONV_THINNING", 1))


def is_skipped(item):
    return any(mark.args[0] for mark in item.iter_markers("skipif"))


def features(item):
    """What running this item covers."""
    marks = (mark.args[0] for mark in item.iter_markers("parametrize"))
    axes = [(names,) if isinstance(names, str) else tuple(names) for names in marks]
    if item.get_closest_marker("by_value"):
        axes = [(name,) for names in axes for name in names]
    return {(names, repr([item.callspec.params[name] for name in names])) for names in axes}


def sample(items):
    """Takes the item whose features have been seen least, until none has a new one."""
    left, seen, chosen = {item: features(item) for item in items}, collections.Counter(), []
    while left := {item: f for item, f in left.items() if not f <= seen.keys()}:
        chosen.append(min(left, key=lambda item: sum(seen[f] for f in left[item])))
        seen.update(left[chosen[-1]])
    return chosen


@pytest.hookimpl(trylast=True)  # after -k and -m
def pytest_collection_modifyitems(config, items):
    if EXHAUSTIVE:
        return
    grids = collections.defaultdict(list)
    for item in items:
        if hasattr(item, "callspec") and not is_skipped(item):
            grids[item.function].append(item)
    dropped = {
        item for grid in grids.values() for item in set(grid) - set(sample(grid)[::THINNING])
    }
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]
