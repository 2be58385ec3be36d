"""Plots the --json file of the `windows` or `mge` suite, or of the sweep."""

import argparse
import json
import pathlib
from typing import Any

from matplotlib.figure import Figure

from benchmarks.sweep import MODES
from benchmarks.workloads import WINDOWS

CURVES = {
    "ours": "jax_rrconv",
    "shifted": "shifted sums",
    "per-label": "lax, once for each label",
    "lax": "lax, ignoring labels",
    "copy": "copy",
}


def windows(figure: Figure, rows: dict[str, Any]) -> None:
    """Forward time against window size."""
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


def sweep(figure: Figure, results: list[dict[str, Any]]) -> None:
    """A line for each scene, with a mark for each of its calls."""
    scenes = list(dict.fromkeys(result["scene"] for result in results))
    lines = [scenes.index(result["scene"]) for result in results]
    titles = {"speedups": "speed-up over plain JAX", "over_limit": "time over the limit"}
    for axes, (key, title) in zip(figure.subplots(1, 2, sharey=True), titles.items(), strict=True):
        for i, mode in enumerate(MODES):
            heights = [line + 0.3 * i - 0.15 for line in lines]
            axes.scatter([result[key][i] for result in results], heights, s=14, label=mode)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.set_xlabel(title)
        axes.grid(alpha=0.3)
    figure.axes[0].set_yticks(range(len(scenes)), scenes)
    figure.axes[0].invert_yaxis()
    figure.legend(figure.axes[0].collections, MODES, loc="outside upper center", ncols=2)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.plot", description=__doc__)
    parser.add_argument("timings", type=pathlib.Path)
    parser.add_argument("picture", type=pathlib.Path)
    args = parser.parse_args()
    timings = json.loads(args.timings.read_text())
    figure = Figure(figsize=(9, 4), layout="constrained")
    if isinstance(timings, list):
        sweep(figure, timings)
    else:
        windows(figure, timings)
    figure.savefig(args.picture, dpi=100)


if __name__ == "__main__":
    main()
