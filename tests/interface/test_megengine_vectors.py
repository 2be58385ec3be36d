"""Results computed by MegEngine 1.13, from the folder that RRCONV_VECTORS names."""

import json
import os
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_rrconv as rr
from jax_rrconv import megengine
from tests.support.paths import (
    FLOAT_PATHS,
    GROUPED_PATHS,
    cpu_paths,
    implementation,
    on_path,
    run_on,
)

FOLDER = os.environ.get("RRCONV_VECTORS")
ACTIVATIONS = {"identity": None, "relu": "relu", "sigmoid": "sigmoid", "h_swish": "hard_swish"}


def load(name):
    with np.load(pathlib.Path(FOLDER, "megengine.npz")) as arrays:
        return {key.split("/")[1]: arrays[key] for key in arrays if key.startswith(f"{name}/")}


def paths_of(case):
    if case["op"] == "mask_propagate":
        return ["xla"]
    paths = list(GROUPED_PATHS if "int8" in case["op"] else FLOAT_PATHS)
    if case["op"] in ("region_conv", "conv_bias"):
        arrays = load(case["name"])
        w, channels = arrays["w"], arrays["x"].shape[1]
        if w.shape[-4:-2] == (1, 1):
            paths += ["strip", "pixel", *cpu_paths("depthwise")]
            has_vectors = channels % 4 == 0 and channels > 8  # fewer are taken as planes
            if has_vectors and max(w.shape[-2:]) <= 7:
                paths.append("tiny")
            if has_vectors and w.shape[-2:] == (3, 3) and case["params"]["dilation"] == [1, 1]:
                paths.append("small")
    return paths


def cases_of(*ops, paths=paths_of):
    if FOLDER is None:
        found = [pytest.param(None, None, marks=pytest.mark.skip("RRCONV_VECTORS is not set"))]
    else:
        cases = json.loads(pathlib.Path(FOLDER, "megengine.json").read_text())
        found = [
            on_path(path, case, name=case["name"])
            for case in cases
            if case["op"] in ops
            for path in paths(case)
        ]
    return pytest.mark.parametrize(("path", "case"), found)


def kernel_of(w, params):
    return megengine.kernel_from_weight(w, params.get("conv_mode", "cross_correlation"))


def options_of(path, params, values):
    return {
        "bias": values["bias"].ravel() if "bias" in values else None,
        "activation": ACTIVATIONS[params.get("nonlinearity", "identity")],
        "strides": params.get("stride", 1),
        "padding": params["padding"],
        "kernel_dilation": params.get("dilation", 1),
        "feature_group_count": params.get("groups", 1),
        "dimension_numbers": ("NCHW", "HWIO", "NCHW"),
        "implementation": implementation(path),
    }


def apply(path, case, arrays, values):
    params = case["params"]
    if case["op"] == "matmul":
        flags = {name: params[name] for name in ("transpose_a", "transpose_b")}
        return rr.conv1x1_matmul(**values, **flags, implementation=implementation(path))
    operands = values["x"], kernel_of(values["w"], params)
    options = options_of(path, params, values) | {"residual": values.get("z")}
    if case["op"] == "region_conv":
        return rr.region_conv(*operands, arrays["rin"], arrays["rout"], **options)
    if case["op"] == "masked_conv":
        return rr.masked_conv(*operands, arrays["mask"], **options)
    if case["op"] == "conv_pool":
        return rr.conv_pool(
            *operands,
            pool={"max": "max", "average": "avg"}[params["pool_mode"]],
            pool_window=params["pool_window"],
            pool_strides=params["pool_stride"],
            pool_padding=params["pool_padding"],
            **options,
        )
    return rr.grouped_conv(*operands, **options)


@cases_of("region_conv", "conv_bias", "masked_conv", "conv_pool", "matmul")
@pytest.mark.by_value
def test_values_and_gradients(path, case):
    arrays = load(case["name"])
    conv = lambda values: apply(path, case, arrays, values)

    def step(values):
        if case["params"].get("max_ties"):  # MegEngine gives a tie's gradient to every maximum.
            return {"y": conv(values)}
        gradients = jax.vjp(conv, values)[1](jnp.asarray(arrays["dy"]))[0]
        return {"y": conv(values)} | {f"d{name}": g for name, g in gradients.items()}

    values = {name: arrays[name] for name in ("x", "w", "bias", "z", "a", "b") if name in arrays}
    for name, result in run_on(path, step, values).items():
        wanted = arrays[name]
        np.testing.assert_allclose(
            result, wanted, rtol=0, atol=1e-5 * max(1, abs(wanted).max()), err_msg=name
        )


@cases_of("region_conv", paths=lambda case: ["xla"])
def test_region_restricted_conv(path, case):
    arrays = load(case["name"])
    names = ("stride", "padding", "dilation", "groups", "conv_mode")
    options = {name: case["params"][name] for name in names if name in case["params"]}
    operands = (arrays.get(name) for name in ("x", "w", "rin", "rout", "bias"))
    y = megengine.region_restricted_conv(*operands, **options)
    np.testing.assert_allclose(y, arrays["y"], rtol=0, atol=1e-5 * max(1, abs(arrays["y"]).max()))


@cases_of("conv_bias_int8")
def test_int8(path, case):
    arrays, params = load(case["name"]), case["params"]
    if params["format"] == "NCHW4":
        arrays = {name: megengine.from_nchw4(a) for name, a in arrays.items()}

    def conv(values):
        return rr.quantized_conv(
            values["x"],
            kernel_of(values["w"], params),
            x_scale=params["x_scale"],
            kernel_scale=params["w_scale"],
            out_scale=params["y_scale"],
            **options_of(path, params, values),
        )

    np.testing.assert_array_equal(run_on(path, conv, arrays), arrays["y"], strict=True)


@cases_of("mask_propagate")
def test_propagate_mask(path, case):
    arrays, params = load(case["name"]), case["params"]
    reached = rr.propagate_mask(
        arrays["mask"],
        params["kernel"],
        strides=params["stride"],
        padding=params["padding"],
        kernel_dilation=params["dilation"],
    )
    np.testing.assert_array_equal(reached, arrays["y"], strict=True)
