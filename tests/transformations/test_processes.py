"""A training step across two processes, which talk over loopback."""

import os
import pathlib
import socket
import subprocess
import sys

import pytest

from tests.support.paths import needs_cpu

_STEP = """
import sys, jax, numpy as np
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(
    sys.argv[1], 2, int(sys.argv[2]), cluster_detection_method="deactivate",
    coordinator_bind_address=sys.argv[1],
)
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
import jax_rrconv as rr
from tests.support.meshes import call, collectives, operands, step_of

conv = call(rr.region_conv, padding="CAUSAL", activation="silu", pad_label=0)
arrays = operands("regions bias", (32,), (4,), batch=4, groups=20)
wanted = jax.jit(step_of(conv))(arrays)
mesh = jax.make_mesh((2, 2), ("across", "within"), (AxisType.Auto,) * 2)
for spec in (P("across", "within"), P("within", "across")):  # the batch, and then the sequence
    sharded = {
        name: jax.make_array_from_callback(
            a.shape, NamedSharding(mesh, P() if name in ("kernel", "bias") else spec), a.__getitem__
        )
        for name, a in arrays.items()
    }
    compiled = jax.jit(step_of(conv)).lower(sharded).compile()
    assert collectives(compiled.as_text()) == {"all-reduce", "collective-permute"}
    assert "jax_rrconv_conv" in compiled.as_text()
    for result, whole in zip(*map(jax.tree.leaves, (compiled(sharded), wanted))):
        assert not result.is_fully_addressable
        for shard in result.addressable_shards:
            np.testing.assert_allclose(shard.data, np.asarray(whole)[shard.index], 1e-4, 1e-4)
print("checked")
"""


@needs_cpu
@pytest.mark.skipif(sys.platform != "linux", reason="JAX's CPU collectives are tested on Linux")
def test_the_batch_and_the_sequence_are_split_over_processes():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", _STEP, address, str(index)],
            cwd=pathlib.Path(__file__).parents[2],
            env={name: v for name, v in os.environ.items() if not name.lower().endswith("_proxy")},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for index in range(2)
    ]
    try:
        for process in processes:
            printed, _ = process.communicate(timeout=120)
            assert process.returncode == 0 and "checked" in printed, printed
    finally:
        for process in processes:
            process.kill()
