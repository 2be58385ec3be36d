"""What was stored with, or written against, an earlier release still works."""

import importlib
import json
import pickle
import re
import subprocess
import sys

import jax
import numpy as np
import pytest
from flax import serialization

import jax_rrconv as rr
from tests.releases import stored
from tests.support.paths import launch_counts, needs_cpu, needs_gpu

FORMATS = sorted(stored.FOLDER.glob("format-*"))
every_format = pytest.mark.parametrize("folder", FORMATS, ids=lambda folder: folder.name)


def check(folder, key, result):
    with np.load(folder / "results.npz") as results:
        np.testing.assert_allclose(stored.sample(result), results[key], rtol=1e-5, atol=1e-5)


def import_module(name):
    if name.endswith("nnx"):
        pytest.importorskip("flax.nnx", exc_type=ImportError)  # it lags behind new JAX releases
    return importlib.import_module(name)


@pytest.mark.parametrize(
    "file",
    [
        pytest.param(file, marks=mark, id=f"{folder.name}-{file.stem}")
        for folder in FORMATS
        for platform, mark in (("cpu", needs_cpu), ("cuda", needs_gpu))
        for file in sorted(folder.glob(f"{platform}-*.export"))
    ],
)
def test_an_exported_program_gives_its_results_on_native_kernels(file):
    program, before = stored.load(file), launch_counts()
    results = jax.block_until_ready(jax.jit(program.call)(*stored.operands(program.in_avals)))
    families = {key[0] for key, count in launch_counts().items() if count > before.get(key, 0)}
    assert families
    for i, result in enumerate(results):
        check(file.parent, f"{file.stem.split('-', 1)[1]}/{i}", result)


@every_format
def test_a_pickled_state_continues_its_stream(folder):
    state = pickle.loads((folder / "state.pickle").read_bytes())
    assert type(state) is rr.CausalState
    check(folder, "state", stored.stream(state, 1)[0])


@every_format
def test_a_pickle_finds_every_public_name(folder):
    members = pickle.loads((folder / "names.pickle").read_bytes())
    assert members and all(getattr(rr, name) is member for name, member in members.items())


@every_format
def test_a_pickle_loads_before_the_package_is_imported(folder):
    program = "import pickle, sys; print(type(pickle.load(sys.stdin.buffer)).__name__)"
    with (folder / "state.pickle").open() as file:
        printed = subprocess.check_output([sys.executable, "-c", program], stdin=file, text=True)
    assert printed.split() == ["CausalState"]


def test_a_new_pickle_names_no_private_module():
    assert b"_src" not in pickle.dumps(stored.public_members(rr))


@every_format
@pytest.mark.parametrize("library", ["nnx", "linen"])
def test_a_checkpoint_restores_its_layers(folder, library):
    import_module(f"jax_rrconv.{library}")
    checkpoint = serialization.msgpack_restore((folder / f"{library}.msgpack").read_bytes())
    assert len(checkpoint) >= 4
    for name, saved in checkpoint.items():
        fresh, apply = stored.layer(library, name, seed=2)
        assert jax.tree.map(np.shape, saved) == jax.tree.map(np.shape, fresh)
        check(folder, f"{library}/{name}", apply(saved))


@every_format
@pytest.mark.parametrize("module", stored.MODULES)
def test_every_released_call_still_binds(folder, module):
    """Parameters keep their names, places and defaults, and new ones are optional."""
    current = stored.signatures(import_module(module))
    positional = lambda parameters: [p.split()[:2] for p in parameters if "POSITIONAL" in p]
    for name, old in json.loads((folder / "signatures.json").read_text())[module].items():
        new = current[name]
        assert positional(new)[: len(positional(old))] == positional(old), name
        assert {p for p in old if not p.endswith("required")} <= set(new), name
        assert {p for p in new if p.endswith("required")} <= set(old), name
        assert {p.split()[0] for p in old} <= {p.split()[0] for p in new}, name


@every_format
def test_no_fixture_holds_a_path(folder):
    for file in folder.iterdir():
        assert not re.search(rb"\.py\b|site-packages", file.read_bytes()), file.name
