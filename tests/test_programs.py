"""The example, the benchmark and the documentation's code run."""

import pathlib
import re
import subprocess
import sys

import matplotlib.image
import pytest

ROOT = pathlib.Path(__file__).parent.parent


def run(*arguments):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_example(tmp_path):
    picture = tmp_path / "smoothed.png"
    printed = run("-m", "examples.smooth_superpixels", "--output", picture)
    assert re.search(r"kernel_grad: .*\n  runs (cuda|cpu):", printed)
    (inside, inside_slope), (ordinary, _) = re.findall(
        r"change ([\d.]+), .* sigma ([\d.]+)", printed
    )
    assert 0 < float(inside) < float(ordinary) and float(inside_slope) > 0
    assert matplotlib.image.imread(picture).std() > 0.1


def test_benchmark_and_its_plot(tmp_path):
    timings, picture = tmp_path / "timings.json", tmp_path / "windows.png"
    printed = run("-m", "benchmarks", "mge-k3-bfloat16", "--batch", 1, "--json", timings)
    run("-m", "benchmarks.plot", timings, picture)
    assert matplotlib.image.imread(picture).std() > 0.01
    assert re.search(
        r"\| mge-k3-bfloat16 \| \S+ (\| \d+ / \d+ ){4}\| \d+ \| [\d.]+ / [\d.]+ \|", printed
    )


def test_benchmark_checks_masks_pools_and_int8():
    rows = {"masked-convnext-40": r"\d+ / \d+", "pool-stem": r"\d+ / \d+", "int8-dense": r"\d+"}
    printed = run("-m", "benchmarks", *rows, "--batch", 1, "--with", "ours")
    for name, cell in rows.items():
        assert re.search(rf"\| {name} \| \S+ \| {cell} \|", printed)


@pytest.mark.parametrize("page", ["README.md", "docs/guide.md"])
def test_documentation(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert "runs " in run("-c", "\n".join(blocks))
