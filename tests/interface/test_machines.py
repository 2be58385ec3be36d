"""GPUs, drivers and builds that cannot run the CUDA kernels, with stand-ins for their facts."""

import sys
import types
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_rrconv as rr
from jax_rrconv import __main__ as report
from jax_rrconv._src.backends import cuda_support, native
from jax_rrconv._src.lowering import rules
from tests.interface.test_dispatch import problem
from tests.support.paths import cuda_text, needs_cpu, needs_cuda_build

WHEEL = "80-real 89-real 90a-real 100-real 120"


def build(architectures=WHEEL, cuda=(13, 0)):
    return types.SimpleNamespace(ARCHITECTURES=architectures, CUDA_VERSION=cuda)


@pytest.fixture
def pretend(monkeypatch):
    def pretend(capabilities, driver, module):
        gpus = [
            types.SimpleNamespace(device_kind=f"Model {i}", compute_capability=capability)
            for i, capability in enumerate(capabilities.split())
        ]
        monkeypatch.setattr(cuda_support, "local_gpus", lambda: gpus)
        monkeypatch.setattr(cuda_support, "driver_version", lambda: driver)
        monkeypatch.setattr(native, "cuda", module)
        monkeypatch.setattr(native, "unavailable_reason", "built without CUDA kernels.")
        rules._warn_once.cache_clear()

    return pretend


@pytest.mark.parametrize(
    ("capabilities", "driver", "module", "cause"),
    [
        *[(gpu, (13, 0), build(), "") for gpu in ("8.0", "8.6 8.9", "9.0", "10.3", "12.1", "13.0")],
        ("9.0", (12, 2), build(cuda=(12, 9)), ""),
        ("9.0", (14, 0), build(), ""),
        ("12.0", (13, 0), build("80 90a-real 90-virtual"), ""),
        ("10.3", (13, 0), build("100f-real"), ""),
        ("7.5", (13, 0), build(), "sm_80 or later, and the Model 0 is sm_75.$"),
        ("7.5", (13, 0), None, "sm_80 or later, and the Model 0 is sm_75.$"),
        ("8.0 7.5", (13, 0), build(), "Model 1 is sm_75. Hide it with CUDA_VISIBLE_DEVICES"),
        ("8.0", (13, 0), build("86"), "no code .* sm_80. Run: RRCONV_CUDA=ON CUDAARCHS=80 pip"),
        ("9.0 10.0", (13, 0), build("90a"), "no code for the Model 1.*CUDAARCHS='90;100' pip"),
        ("12.0", (13, 0), build("100f"), "no code"),
        ("9.0", (12, 8), build(), "driver for CUDA 13.0.*runs CUDA 12.8.*nvcc of CUDA 12"),
        ("13.0", (13, 1), build(cuda=(13, 2)), "driver for CUDA 13.2"),  # its PTX is too new
        ("9.0", (13, 0), None, "built without CUDA kernels. Run: RRCONV_CUDA=ON"),
    ],
)
def test_the_cause_is_named(pretend, capabilities, driver, module, cause):
    pretend(capabilities, driver, module)
    if not cause:
        assert cuda_support.obstacle(cuda_support.this_machine(), module, "") == ""
        return
    with pytest.raises(ValueError, match=cause):
        cuda_text(*problem((1, 8, 8, 4), (3, 3), implementation="native"))


def every_target(x, pool):
    kernel = jnp.ones((4, 1, 64))
    y = rr.region_conv(x, kernel, jnp.arange(32) // 9, feature_group_count=64)
    y += rr.conv_general_dilated(x, kernel, (1,), "SAME", None, None, ("NWC", "WIO", "NWC"), 64)
    y += rr.causal_conv1d(x, kernel, out_gate=x)
    return rr.causal_conv1d_update(pool, y[0], kernel, jnp.arange(32))


ARGUMENTS = np.ones((1, 32, 64), np.float32), np.ones((32, 3, 64), np.float32)


def check_one_warning(cause):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert "@jax_rrconv" not in cuda_text(lambda *a: every_target(*a), *ARGUMENTS)
    (warning,) = caught
    assert cause in str(warning.message)


@pytest.mark.parametrize(
    ("capability", "driver", "module", "cause"),
    [
        ("7.5", (13, 0), build(), "sm_75"),
        ("9.0", (12, 8), build(), "runs CUDA 12.8"),
        ("8.9", (13, 0), build("90a-real"), "no code"),
    ],
)
def test_every_call_takes_the_xla_path_with_one_warning(pretend, capability, driver, module, cause):
    pretend(capability, driver, module)
    check_one_warning(cause)
    choices = rr.explain(every_target, *ARGUMENTS, platform="cuda")
    assert all(c.kernel == "xla:taps" and cause in c.reason for c in choices) and len(choices) == 3


@pytest.mark.parametrize(
    ("module", "cause"),
    [
        (None, "built without CUDA"),
        (types.SimpleNamespace(FFI_API_VERSION=(0, 999)), "newer jaxlib"),
    ],
)
def test_so_it_does_with_a_module_that_does_not_load(monkeypatch, module, cause):
    monkeypatch.setitem(sys.modules, "jax_rrconv._cuda_kernels", module)
    for name, value in zip(("cuda", "unavailable_reason"), native.load(), strict=True):
        monkeypatch.setattr(native, name, value)
    rules._warn_once.cache_clear()
    check_one_warning(cause)


@needs_cuda_build
def test_explain_answers_for_a_named_gpu_on_any_machine(pretend):
    pretend("7.5", (12, 0), native.cuda)
    choices = rr.explain(every_target, *ARGUMENTS, gpu="A100")
    assert choices and all(choice.kernel.startswith("cuda:") for choice in choices)


@needs_cuda_build
def test_the_module_says_what_it_was_built_for():
    first = int(native.cuda.ARCHITECTURES.split()[0].split("-")[0].rstrip("af"))
    machine = cuda_support.Machine((("GPU", first),), native.cuda.CUDA_VERSION)
    assert first >= 80 and machine.driver >= (12, 0)
    assert cuda_support.obstacle(machine, native.cuda, "") == ""


@pytest.mark.parametrize(
    ("origin", "source"),
    [
        (None, "."),
        ('{"url": "file:///a.whl", "archive_info": {}}', "."),
        ('{"url": "file:///a", "dir_info": {"editable": true}}', "-e file:///a"),
        ('{"url": "file:///a", "vcs_info": {"vcs": "git", "commit_id": "1f"}}', "git+file:///a@1f"),
    ],
)
@pytest.mark.parametrize(("installer", "tool"), [("pip\n", "pip"), ("uv", "uv pip")])
def test_the_mending_command(tmp_path, monkeypatch, origin, source, installer, tool):
    (info := tmp_path / "jax_rrconv-1.dist-info").mkdir()
    (info / "INSTALLER").write_text(installer)
    if origin:
        (info / "direct_url.json").write_text(origin)
    monkeypatch.syspath_prepend(tmp_path)
    command = cuda_support.reinstall_command.__wrapped__()
    assert command.startswith(f"{tool} install") and command.endswith(f"--no-cache-dir {source}")


@pytest.fixture
def one_device(monkeypatch):
    devices = jax.local_devices
    monkeypatch.setattr(jax, "local_devices", lambda backend: devices(backend=backend)[:1])


def test_the_report_checks_each_device(capsys):
    assert report.main() == 0
    printed = capsys.readouterr().out
    assert f"jax_rrconv {rr.__version__}" in printed and f"jax {jax.__version__}" in printed
    for device in jax.local_devices():
        assert f"{device} ({device.device_kind}): runs " in printed


@needs_cpu
def test_the_report_fails_on_a_wrong_result(one_device, monkeypatch, capsys):
    conv = rr.region_conv
    monkeypatch.setattr(rr, "region_conv", lambda *args, **options: conv(*args, **options) + 1)
    assert report.main() == 1 and "WRONG" in capsys.readouterr().out


@needs_cpu
def test_the_report_says_how_to_give_jax_the_gpu(one_device, pretend, monkeypatch, capsys):
    pretend("", (12, 8), None)
    monkeypatch.setattr(report, "_packages", dict)
    assert report.main() == 0 and "pip install 'jax[cuda12]'" in capsys.readouterr().out
