"""Runs workloads beside their plain JAX rivals, checks every answer and prints a Markdown table.

Cells are microseconds, as forward / training step. A training step is the forward pass and the
gradients of x, kernel and bias in one jit.
"""

import argparse
import dataclasses
import json
import pathlib
from functools import partial

import jax

import jax_rrconv as rr
from benchmarks import cpu
from benchmarks.contenders import CONTENDERS, ours
from benchmarks.runner import Row, speedups, time_all
from benchmarks.workloads import SUITES as GPU_SUITES
from benchmarks.workloads import Workload

SUITES = GPU_SUITES | cpu.SUITES
WORKLOADS = {name: workload for suite in SUITES.values() for name, workload in suite.items()}


def format_row(title: str, workload: Workload, names: list[str], row: Row) -> str:
    cells = [" / ".join(f"{t.microseconds:.0f}" for t in row.get(name, [])) for name in names]
    first = row.get(names[0], [])
    inputs = jax.eval_shape(workload.inputs)
    implementation = names[0] if names[0] in ("native", "xla") else None
    # Where taps are counted first, the last call is the convolution itself.
    kernel = rr.explain(partial(ours, workload, implementation=implementation), inputs)[-1].kernel
    spread = f"{max((t.spread for t in first), default=0):.0%}"
    ratios = " / ".join(f"{speedup:.1f}" for speedup in speedups(workload, row, names[0]))
    return f"| {' | '.join([title, kernel, *cells, ratios, spread])} |"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"workloads, or suites: {', '.join(SUITES)}")
    parser.add_argument(
        "--with", dest="contenders", nargs="+", choices=CONTENDERS,
        default=["ours", "shifted", "patches", "per-label", "lax", "copy"],
        help="the columns; speed-up and spread are those of the first",
    )  # fmt: skip
    parser.add_argument(
        "--same-answer",
        action="store_true",
        help="times only the columns that compute the workload",
    )
    parser.add_argument("--batch", type=int, help="replaces each batch size, for a CPU")
    parser.add_argument("--json", type=pathlib.Path, help="also writes the timings here")
    args = parser.parse_args()

    workloads: dict[str, Workload] = {}
    on_cpu = jax.default_backend() == "cpu"
    for name in args.names or (["cpu"] if on_cpu else ["depthwise", "grouped"]):
        if name not in SUITES and name not in WORKLOADS:
            parser.error(f"{name} is not one of {', '.join([*SUITES, *WORKLOADS])}")
        workloads |= SUITES.get(name) or {name: WORKLOADS[name]}
    if args.batch:
        workloads = {name: w.but(shape=(args.batch, *w.shape[1:])) for name, w in workloads.items()}

    def timed(w: Workload) -> list[str]:
        return [c for c in args.contenders if CONTENDERS[c].same_answer(w) or not args.same_answer]

    device = jax.devices()[0].device_kind
    print(f"{device}, JAX {jax.__version__}; microseconds, forward / training step\n")
    header = ["workload", "kernel", *args.contenders, "speed-up over plain JAX", "spread"]
    print(f"| {' | '.join(header)} |\n|{'---|' * len(header)}")
    rows = {}
    for name, row in time_all(workloads, timed):
        rows[name] = row
        print(format_row(name, workloads[name], args.contenders, row), flush=True)
        if args.json:
            args.json.write_text(json.dumps(rows, default=dataclasses.asdict, indent=1))


if __name__ == "__main__":
    main()
