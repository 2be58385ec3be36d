"""The layers import in one direction."""

import pathlib
import re

import pytest

ROOT = pathlib.Path(__file__).parents[2]
PYTHON_LAYERS = ["core", "backends", "arguments", "lowering", "api", "transforms"]
# For each folder of C++, those whose headers it may include beside its own.
NATIVE_LAYERS = {
    "core": [],
    "cpu": ["core"],
    "cuda/common": ["core"],
    "cuda/depthwise": ["core", "cuda/common", "cuda/family.h"],
    "cuda/grouped": ["cuda/common", "cuda/family.h"],
    "cuda/mixer": ["core", "cuda/common"],
    "cuda/regions": ["core", "cuda/common"],
    "cuda/repair": ["cuda/common", "cuda/family.h"],
    "cuda/general": ["cuda/common", "cuda/family.h"],
}


def found_in(folder, files, pattern):
    texts = [file.read_text() for file in (ROOT / folder).rglob(files)]
    assert texts
    return {name for text in texts for name in re.findall(pattern, text, re.MULTILINE)}


@pytest.mark.parametrize("layer", PYTHON_LAYERS)
def test_python_imports_only_lower_layers(layer):
    used = found_in(f"jax_rrconv/_src/{layer}", "*.py", r"^ *from jax_rrconv(?:\._src\.)?(\w*)")
    assert used <= {"version", *PYTHON_LAYERS[: PYTHON_LAYERS.index(layer) + 1]}


@pytest.mark.parametrize("folder", NATIVE_LAYERS)
def test_kernels_include_only_lower_layers(folder):
    included = found_in(folder, "*.[ch]*", r'^#include "(.*)"')
    assert not [name for name in included if not name.startswith((folder, *NATIVE_LAYERS[folder]))]
