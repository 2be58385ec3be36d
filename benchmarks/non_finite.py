"""Times training steps whose x or dy is not finite, and prints each over the finite step."""

import argparse
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp

from benchmarks.contenders import ours
from benchmarks.runner import make_operands, training_step
from benchmarks.timing import measure
from benchmarks.workloads import WORKLOADS, Workload

DEFAULT = ["convnext", "replk", "lm-k128", "dense-region", "resnext-4", "stem-7x7-no-labels"]


def _middle(array: jax.Array) -> tuple[int, ...]:
    return tuple(size // 2 for size in array.shape)


def _corner(array: jax.Array) -> tuple[int, ...]:
    return (0,) * array.ndim


# The operand, where it is spoiled, and with what.
COLUMNS: dict[str, tuple[str, Callable[[jax.Array], tuple[int, ...]], float]] = {
    "a NaN in x": ("x", _middle, jnp.nan),
    "an infinity in dy's corner": ("dy", _corner, jnp.inf),
    "a NaN image in x": ("x", lambda _: (-1,), jnp.nan),
    "an infinite image in dy": ("dy", lambda _: (-1,), jnp.inf),
    "only NaN in both": ("x dy", lambda _: (), jnp.nan),
    "only infinities in x": ("x", lambda _: (), jnp.inf),
    "only infinities in dy": ("dy", lambda _: (), jnp.inf),
    "only infinities in both": ("x dy", lambda _: (), jnp.inf),
}


def time_row(workload: Workload) -> list[float]:
    """Microseconds of the finite step, and then of each column."""
    inputs, dy = jax.jit(partial(make_operands, workload))()
    step = jax.jit(partial(training_step, partial(ours, workload)))
    times = [measure(partial(step, inputs, dy)).microseconds]
    for names, where, value in COLUMNS.values():
        arrays = {"x": inputs.x, "dy": dy}
        arrays |= {n: arrays[n].at[where(arrays[n])].set(value) for n in names.split()}
        run = partial(step, inputs._replace(x=arrays["x"]), arrays["dy"])
        times.append(measure(run).microseconds)
    return times


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.non_finite", description=__doc__)
    parser.add_argument("names", nargs="*", default=DEFAULT, help="workloads of `benchmarks`")
    names = parser.parse_args().names
    if unknown := set(names) - set(WORKLOADS):
        parser.error(f"{', '.join(unknown)} is not one of {', '.join(WORKLOADS)}")
    print(f"| workload | finite, in microseconds | {' | '.join(COLUMNS)} |")
    print("|---" * (2 + len(COLUMNS)) + "|")
    for name in names:
        finite, *others = time_row(WORKLOADS[name])
        ratios = " | ".join(f"{time / finite:.1f}" for time in others)
        print(f"| {name} | {finite:.0f} | {ratios} |", flush=True)


if __name__ == "__main__":
    main()
