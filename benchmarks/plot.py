"""Plots time against window size, from the --json file of the `windows` or `mge` suite."""

import argparse
import json
import pathlib

import matplotlib.figure

from benchmarks.workloads import WINDOWS

CURVES = {
    "ours": "jax_rrconv",
    "shifted": "shifted sums",
    "per-label": "lax, once for each label",
    "lax": "lax, ignoring labels",
    "copy": "copy",
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.plot", description=__doc__)
    parser.add_argument("timings", type=pathlib.Path)
    parser.add_argument("picture", type=pathlib.Path)
    args = parser.parse_args()
    rows = json.loads(args.timings.read_text())

    figure = matplotlib.figure.Figure(figsize=(9, 3.6), layout="constrained")
    for axes, dtype in zip(
        figure.subplots(1, 2, sharey=True), ("float32", "bfloat16"), strict=True
    ):
        timed = {
            w.window[0]: rows[name]
            for name, w in WINDOWS.items()
            if w.dtype == dtype and name in rows
        }
        for name, label in CURVES.items():
            times = {
                size: row[name][0]["microseconds"] for size, row in timed.items() if name in row
            }
            if times:
                axes.plot(list(times), list(times.values()), marker="o", markersize=4, label=label)
        axes.set(title=dtype, xlabel="window size", xticks=list(timed), yscale="log")
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel("forward pass, microseconds")
    figure.axes[0].legend()
    figure.savefig(args.picture, dpi=100)


if __name__ == "__main__":
    main()
