"""The examples, the benchmarks and the documentation's code run."""

import os
import pathlib
import re
import shutil
import subprocess
import sys

import jax
import matplotlib.image
import numpy as np
import pytest

from benchmarks import packed, scenes
from benchmarks.limit import Rates, limit
from benchmarks.runner import time_all
from benchmarks.workloads import Workload, packed_layer
from docs import write_reference
from tests.support.sampling import EXHAUSTIVE

ROOT = pathlib.Path(__file__).parents[2]


def run(*arguments):
    command = [sys.executable, *map(str, arguments)]
    # These programs run long enough to repay XLA's optimisations. The last flag counts.
    env = os.environ | {
        "XLA_FLAGS": os.environ["XLA_FLAGS"] + " --xla_backend_optimization_level=1"
    }
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_smooth_superpixels(tmp_path):
    picture = tmp_path / "smoothed.png"
    printed = run("-m", "examples.smooth_superpixels", "--output", picture)
    assert re.search(r"backward: .*\n  runs (cuda|cpu):", printed)
    lines = [line for line in printed.splitlines() if line and not line.startswith(" ")]
    assert len(set(lines)) == len(lines)
    (inside, inside_slope), (ordinary, _) = re.findall(
        r"change ([\d.]+), .* sigma ([\d.]+)", printed
    )
    assert 0 < float(inside) < float(ordinary) and float(inside_slope) > 0
    assert matplotlib.image.imread(picture).std() > 0.1


def figures(printed, pattern):
    return [float(figure) for figure in re.findall(pattern + r" ([\d.e+-]+)", printed)]


def needs_nnx():
    pytest.importorskip("flax.nnx", exc_type=ImportError)  # it lags behind new JAX releases


def test_fill_disparity(tmp_path):
    printed = run("-m", "examples.fill_disparity", "--output", tmp_path / "filled.png")
    inside, anywhere = figures(printed, "mean error")
    assert 0 < inside < anywhere and figures(printed, "Holes left:") == [0]
    assert matplotlib.image.imread(tmp_path / "filled.png").std() > 0.1


def test_masked_layers(tmp_path):
    printed = run("-m", "examples.masked_layers", "--output", tmp_path / "masks.png")
    shares, (change, error) = figures(printed, r"Layer \d:"), figures(printed, "by up to")
    assert len(shares) == 4 and shares == sorted(shares) and shares[-1] < 20
    assert error < 1e-4 * change
    assert matplotlib.image.imread(tmp_path / "masks.png").std() > 0.1


def test_check_gradients():
    printed = run("-m", "examples.check_gradients")
    assert figures(printed, "outputs is")[0] > 0 and figures(printed, "inside it and") == [0]


def test_packed_language_model():
    needs_nnx()
    printed = run("-m", "examples.packed_language_model", "--steps", 20)
    assert figures(printed, "at first,")[0] < 0.7 * figures(printed, "a byte:")[0]
    packed, unlabelled, streamed = figures(printed, "calls? by")
    assert max(packed, streamed) < 1e-4 and unlabelled > 0.1


def test_serve_language_model():
    needs_nnx()
    printed = run("-m", "examples.serve_language_model", "--steps", 1)
    assert printed.count("leaves slot") == 7 and figures(printed, "alone by")[0] < 1e-4


def test_stream_codec():
    printed = run("-m", "examples.stream_codec", "--steps", 150)
    assert figures(printed, "decibels:")[0] > 10 and figures(printed, "one call by")[0] < 1e-5


def test_packed_unet(tmp_path):
    needs_nnx()
    printed = run("-m", "examples.packed_unet", "--steps", 80, "--output", tmp_path / "canvas.png")
    assert figures(printed, "denoised")[0] < figures(printed, "squared error")[0]
    assert figures(printed, "own call by")[0] < 1e-4 and figures(printed, "elsewhere:") == [0]
    assert matplotlib.image.imread(tmp_path / "canvas.png").std() > 0.1


def needs_weights(model):
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download(model, "model.safetensors")
    except OSError as error:  # which the client's errors of network and access are
        pytest.skip(f"{model} cannot be had: {error}")


def test_classify_photographs(tmp_path):
    needs_weights("timm/resnet18.a1_in1k")
    printed = run("-m", "examples.classify_photographs", "--output", tmp_path / "canvas.png")
    assert "451x300: Egyptian cat" in printed and "600x400: espresso" in printed
    assert figures(printed, "own call by")[0] < 1e-3
    assert matplotlib.image.imread(tmp_path / "canvas.png").std() > 0.1


@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng makes the speech")
def test_transcribe(tmp_path):
    needs_weights("facebook/wav2vec2-base-960h")
    lines = {tmp_path / "a.wav": "quick brown fox", tmp_path / "b.wav": "all men are created equal"}
    for file, words in lines.items():
        subprocess.run(["espeak-ng", "-s", "140", "-w", file, words], check=True)
    first, second = run("-m", "examples.transcribe", *lines).splitlines()
    assert "BROWN FOX" in first and "CREATED EQUAL" in second


def test_packed_benchmark():
    models = list(packed.MODELS) if EXHAUSTIVE else ["wav2vec2"]
    options = ["--items", 3, "--shrink", 32, "--blocks", 1, "--check", "--models", *models]
    printed = run("-m", "benchmarks.packed", *options, *["--with", "ours"] * (not EXHAUSTIVE))
    errors = re.findall(r"\| ours \|.* ([\d.]+)% \|$", printed, re.MULTILINE)
    assert len(errors) == len(models) and max(map(float, errors)) < 5


def test_map_items_benchmark():
    printed = run("-m", "benchmarks.map_items", "--items", 2, "--shrink", 16, "--blocks", 1)
    assert printed.count(" s\n") == 3 and figures(printed, "differ by")[0] < 1e-4


def test_model_benchmark():
    models, size = (["convnext-t", "replknet-31b"], 64) if EXHAUSTIVE else (["convnext-t"], 32)
    options = ["--batch", 4, "--size", size, "--blocks", 1, "--models", *models]
    options += ["--float32"] * EXHAUSTIVE
    printed = run("-m", "benchmarks.models", *options)
    assert len(re.findall(r"^\| \S+ \| 4 (\| [\d.]+ ){3}", printed, re.MULTILINE)) == len(models)


def test_benchmark_and_its_plot(tmp_path):
    timings, picture = tmp_path / "timings.json", tmp_path / "windows.png"
    printed = run("-m", "benchmarks", "mge-k3-bfloat16", "--batch", 1, "--json", timings)
    run("-m", "benchmarks.plot", timings, picture)
    assert matplotlib.image.imread(picture).std() > 0.01
    assert re.search(
        r"\| mge-k3-bfloat16 \| \S+ (\| \d+ / \d+ |\|  ){5}\| \d+ \| [\d.]+ / [\d.]+ \|", printed
    )


def test_benchmark_checks_every_kind_of_call():
    rows = {"fcmae": r"\d+ / \d+", "pool-stem": r"\d+ / \d+", "int8-dense": r"\d+"}
    rows |= {
        f"cpu-{name}": r"\d+ / \d+" for name in ("thumbnail-weight", "partial", "lfm2", "ocean-f64")
    }
    printed = run("-m", "benchmarks", *rows, "--batch", 1, "--with", "ours")
    for name, cell in rows.items():
        assert re.search(rf"\| {name} \| \S+ \| {cell} \|", printed)


def test_serving_benchmark():
    options = ["--rows", "decode-1", "--layers", 2, "--slots", 4, "--keywords"]
    assert re.search(r"\| decode-1 (\| [\d.]+ ){8}\|", run("-m", "benchmarks.serving", *options))


def test_the_sweep_is_seeded():
    calls = lambda seed: [scenes.draw(seed, s, i, 2**20) for s in scenes.SCENES for i in range(4)]
    assert calls(0) == calls(0) != calls(1)


def test_the_sweep_reports_its_worst_call_and_is_plotted(tmp_path):
    results, picture = tmp_path / "results.json", tmp_path / "sweep.png"
    options = ["--scenes", "language-model", "--count", 1, "--elements", 1, "--seed", 11]
    printed = run("-m", "benchmarks.sweep", *options, "--json", results)
    assert re.search(r"\| speed-up, training step (\| [\d.]+ ){6}\|", printed)
    assert re.search(r"\| language-model \| .* (\| [\d.]+ / [\d.]+ ){3}\|", printed)
    run("-m", "benchmarks.plot", results, picture)
    assert matplotlib.image.imread(picture).std() > 0.01


def test_the_limit_is_the_slower_of_bytes_and_products():
    # Each pixel has 4 bytes in x, y, dy and dx, and 225 multiply-adds a pass.
    workload = Workload((1, 1000, 1000, 1), (15, 15), "float32")
    assert limit(workload, Rates(1, 1e9, 1, 1)) == pytest.approx([8, 20], rel=1e-3)
    assert limit(workload, Rates(1e9, 1, 1e9, 1e9)) == pytest.approx([225, 675])


@pytest.mark.parametrize("channels_first", [False, True])
def test_rivals_agree_on_a_residual_and_a_channel_multiplier(channels_first):
    workload = Workload((2, 9, 9, 3), (3, 3), "float32", "cells", 4, 3, out_channels=6, stride=2)
    workload = workload.but(residual=True, activation="relu", channels_first=channels_first)
    # The runner raises if any result or gradient differs from the XLA path's.
    with jax.numpy_rank_promotion("allow"):
        ((_, row),) = time_all({"call": workload}, lambda _: ["ours", "shifted"])
    assert [len(timings) for timings in row.values()] == [2, 2]


@pytest.mark.parametrize(("stride", "rival"), [(2, "shifted"), (3, "patches")])
def test_rivals_agree_on_a_canvas(stride, rival):
    workload = packed_layer((2, 50, 31, 3), 4, 3, stride).but(padding="VALID", activation="gelu")
    with jax.numpy_rank_promotion("allow"):
        ((_, row),) = time_all({"call": workload}, lambda _: ["ours", "shifted", "patches"])
    assert list(row) == ["ours", rival]


@pytest.mark.parametrize(
    "changes", [{"statistic": "mean"}, {"residual": True, "channels_first": True}]
)
def test_rivals_agree_on_statistics(changes):
    workload = Workload((2, 30, 9, 4), (1, 1), "float32", "canvas", 4, 2, statistic="norm")
    names = ["ours", "per-label", "one-hot", "segment-sum", "lax"]
    with jax.numpy_rank_promotion("allow"):
        ((_, row),) = time_all({"call": workload.but(**changes)}, lambda _: names)
    assert list(row) == names


PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def code_of(name):
    return re.findall(r"```python\n(.*?)```", PAGES[name].read_text(), re.DOTALL)


@pytest.mark.parametrize("name", [name for name in PAGES if code_of(name)])
def test_the_code_of_a_page(name):
    code = "\n".join(code_of(name))
    if "import nnx" in code:
        needs_nnx()
    printed = run("-c", code)
    assert ("runs " in printed) == ("rr.explain" in code)


@pytest.mark.parametrize(
    ("mode", "boundary"), [("zeros", "fill"), ("edge", "extend"), ("wrap", "wrap"), (None, "fill")]
)
@pytest.mark.filterwarnings("ignore:nan_treatment='interpolate'")  # astropy's, of empty windows
def test_the_smoothing_recipe_equals_astropy(mode, boundary):
    convolve = pytest.importorskip("astropy.convolution").convolve
    recipe, rng = {}, np.random.default_rng(0)
    exec(code_of("images.md")[0], recipe)
    image, weights = rng.standard_normal((14, 17)), rng.random((3, 5))
    image[rng.random(image.shape) < 0.2] = image[4:9, 5:12] = np.nan
    image[10:13, 2:7] = np.nan
    image[11, 4], weights[1, 2] = 7, 0  # a number that no weight meets
    wanted = convolve(image, weights, boundary, fill_value=np.nan if mode else 0)
    if mode is None:  # astropy's default
        result = recipe["smooth"](np.pad(image, 2), weights)[2:-2, 2:-2]
    else:
        result = recipe["smooth"](image, weights, mode)
    assert np.isnan(wanted).any()
    np.testing.assert_allclose(result, wanted, atol=1e-5)


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    page = PAGES[name]
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


def test_the_reference_is_current():
    needs_nnx()
    assert write_reference.PAGE.read_text() == write_reference.page(), "run `make reference`"
