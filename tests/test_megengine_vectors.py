"""Results computed by MegEngine 1.13, from the folder that RRCONV_VECTORS names."""

import json
import os
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_rrconv as rr
from tests.paths import implementation, on_path, run_on

FOLDER = os.environ.get("RRCONV_VECTORS")
ACTIVATIONS = {"identity": None, "relu": "relu", "sigmoid": "sigmoid", "h_swish": "hard_swish"}


def load(name):
    with np.load(pathlib.Path(FOLDER, "megengine.npz")) as arrays:
        return {key.split("/")[1]: arrays[key] for key in arrays if key.startswith(f"{name}/")}


def parameters():
    if FOLDER is None:
        return [pytest.param(None, None, marks=pytest.mark.skip("RRCONV_VECTORS is not set"))]
    found = []
    for case in json.loads(pathlib.Path(FOLDER, "megengine.json").read_text()):
        if case["op"] in ("region_conv", "conv_bias"):
            arrays = load(case["name"])
            w, channels = arrays["w"], arrays["x"].shape[1]
            paths = ["xla", "general"]
            if w.shape[-4:-2] == (1, 1):
                paths.append("strip")
                if (
                    w.shape[-2:] == (3, 3)
                    and channels % 4 == 0
                    and case["params"]["dilation"] == [1, 1]
                ):
                    paths.append("small")
            found += [on_path(path, case, name=case["name"]) for path in paths]
    return found


@pytest.mark.parametrize(("path", "case"), parameters())
def test_matches_megengine(path, case):
    arrays, params = load(case["name"]), case["params"]

    def conv(values):
        w = values["w"].reshape(-1, *values["w"].shape[-3:])
        options = {
            "bias": values["bias"].ravel() if "bias" in values else None,
            "residual": values.get("z"),
            "activation": ACTIVATIONS[params.get("nonlinearity", "identity")],
            "strides": params.get("stride", 1),
            "padding": params["padding"],
            "kernel_dilation": params["dilation"],
            "feature_group_count": params["groups"],
            "dimension_numbers": ("NCHW", "OIHW", "NCHW"),
            "implementation": implementation(path),
        }
        if params.get("conv_mode") == "convolution":
            w = jnp.flip(w, (-2, -1))
        if case["op"] == "conv_bias":
            return rr.grouped_conv(values["x"], w, **options)
        return rr.region_conv(values["x"], w, arrays["rin"], arrays["rout"], **options)

    def step(values):
        gradients = jax.vjp(conv, values)[1](jnp.asarray(arrays["dy"]))[0]
        return {"y": conv(values)} | {f"d{name}": g for name, g in gradients.items()}

    values = {name: arrays[name] for name in ("x", "w", "bias", "z") if name in arrays}
    for name, result in run_on(path, step, values).items():
        wanted = arrays[name]
        np.testing.assert_allclose(
            result, wanted, rtol=0, atol=1e-5 * max(1, abs(wanted).max()), err_msg=name
        )
