import json
from pathlib import Path

import pytest

from tests.rigs.processes import run_python


@pytest.fixture(scope="module")
def seen():
    return json.loads(run_python(Path(__file__).with_name("on_simulated_device.py")).stdout)


def test_offload_returns_before_the_copy_ends_and_only_the_stream_waits(seen):
    assert seen["offload"] == {
        "completed_early": False,
        "syncs": 0,
        "compute_ends_s": pytest.approx(1.5),  # The producer's 0.5 s, then the copy's 1 s.
        "host_waited_s": pytest.approx(1.5),
        "completed": True,
        "pinned": True,
        "values": [1.0],
    }


def test_probes_recover_the_set_rates_and_give_their_memory_back(seen):
    rows = seen["probes"]["probes"]
    assert len({(row["kind"], row["pinned"], row["size_bytes"]) for row in rows}) == 10
    for row in rows:
        assert row["gb_per_s"] == pytest.approx(1.0 if row["kind"] == "d2d" else 0.2, rel=0.05)
        assert row["clock"] == "device"
    assert seen["probes"]["kept_bytes"] == 0


def test_the_sweep_fits_in_free_memory(seen):
    result = seen["nearly_full"]
    assert max(row["size_bytes"] for row in result["probes"]) == 4 << 20
    assert "too little device memory is free for 16 MiB" in result["notes"][0]


@pytest.mark.parametrize("case", ["one block fits", "slow link", "fast link"])
def test_the_example_gives_the_same_output_with_the_predicted_stall_and_memory(seen, case):
    example = seen["examples"][case]
    plan = example["plan"]
    assert example["same_output"] and plan["streamed_bytes"]
    assert (plan["stall_s"] == 0) == (case == "fast link")
    assert example["stall_s"] == pytest.approx(plan["stall_s"], rel=0.1, abs=1e-6)
    assert example["peak_bytes"] == pytest.approx(plan["peak_bytes"], rel=0.05)
