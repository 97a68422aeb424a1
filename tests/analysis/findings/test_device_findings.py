"""On written records of devices that the tests do not have."""

import pytest

from tests.analysis.findings.synthetic import BASE_US, causes, only

STEPS = list(range(100))
GB = 10**9
H100 = {"device_name": "NVIDIA H100 80GB HBM3", "device_memory_bytes": 80 * GB}
FED = {"has_lag": 1, "fed_us/forward": 40_000, "fed_us/backward": 60_000}


@pytest.fixture
def on_gpu(report):
    def of(*lines, by_rank=lambda rank: [], device_facts=FED, us=BASE_US, ranks=1, **environment):
        return report(
            base=us,
            device_us=us,
            device_facts=device_facts,
            ranks=ranks,
            lines=lambda rank: [*lines, *by_rank(rank)],
            environment=H100 | environment,
        )

    return of


def gauges(values):
    columns = {name: v if isinstance(v, list) else [v] * 100 for name, v in values.items()}
    return {"kind": "gauges", "steps": STEPS, "values": columns}


def sensors(limit_watts=700):
    limits = {"power_limit_watts": limit_watts, "usual_power_limit_watts": 700}
    return {"kind": "sensors", "counts_kernel_time": True, "max_clock_mhz": 1980, **limits}


def memory(held_gb, peak_gb):
    sizes = {"device_allocated": [held_gb * GB] * 100, "device_peak": [peak_gb * GB] * 100}
    return {"kind": "memory", "steps": STEPS, "bytes": sizes}


def inspected(tflop, dtype, recomputed=0.0):
    flops = {"linear_flops": tflop * 1e12, "attention_flops": 0}
    size = {"size": 8, "squares": 8}
    of_batch = {**size, **flops, "dtype": dtype, "spans_devices": False}
    workload = {
        "kind": "workload",
        "first_step": 0,
        "n": 100,
        "facts": {"described": 0},
        "usual": size,
    }
    line = {"kind": "inspection", "step": 7, "operators": 9_000, **flops, "flops_by_dtype": {}}
    return workload | {"inspected": of_batch}, line | {
        "recomputed_flops": recomputed * tflop * 1e12
    }


def searched(busy_share=0.1):
    found = {"rows": [], "saved_share": 0, "phases": []}
    return {"kind": "syncs", "step": 13, "slowdown": 1.2, "busy_share": busy_share, **found}


SETUP = {"kind": "setup", "compiled": False}
DRAINED = {"has_lag": 1}


@pytest.mark.parametrize(
    ("accumulation", "batch", "effect"),
    [(1, 64, "changes the optimisation"), (4, 32, "updates stay the same")],
)
def test_a_small_batch_gets_the_one_that_should_fit(on_gpu, accumulation, batch, effect):
    lines = SETUP, sensors(), gauges({"utilisation/device": 30}), memory(10, 15)
    found = on_gpu(*lines, device_facts=DRAINED, accumulation=accumulation)
    launches, small = found["findings"]
    assert (launches["cause"], launches["speedup"]) == ("host_bound", pytest.approx(1 / 0.3, 0.01))
    assert "CUDA graphs" in launches["advice"]
    assert (small["cause"], small["action"]) == (
        "small_batch",
        {"setting": "batch_size", "value": batch},
    )
    assert effect in small["advice"]
    assert found["device"]["idle_share"] == pytest.approx({"low": 0.65, "high": 0.75})


def test_a_batch_is_not_small_if_the_device_is_busy_or_full_or_waits_for_data(on_gpu):
    def with_(percent, peak_gb, **options):
        lines = SETUP, sensors(), gauges({"utilisation/device": percent}), memory(10, peak_gb)
        return [cause for cause, _ in causes(on_gpu(*lines, **options))]

    assert with_(97, 15) == []
    assert with_(97, 15, device_facts=DRAINED) == []
    assert with_(30, 70, device_facts=DRAINED) == ["host_bound"]
    assert with_(30, 15, us={**BASE_US, "data": 220_000}) == ["data"]


def test_a_lag_that_fades_with_the_clocks_drift_is_not_taken_for_none(on_gpu):
    us = {"forward": 400_000, "backward": 600_000}
    fading = {"has_lag": 1, "fed_us/backward": lambda rank, step: 20_000 * (step < 30)}
    assert causes(on_gpu(searched(), us=us, device_facts=fading)) == []
    assert causes(on_gpu(searched(), us=us, device_facts=DRAINED)) == [("host_bound", [])]


def test_no_lag_alone_does_not_prove_that_the_host_is_to_blame(on_gpu):
    assert causes(on_gpu(device_facts=DRAINED)) == []
    assert causes(on_gpu(searched(busy_share=0.9), device_facts=DRAINED)) == []


def test_an_older_record_gets_no_bounds_and_no_verdict(on_gpu):
    found = on_gpu(device_facts={})
    assert (causes(found), found["device"]["idle_share"]) == ([], None)
    assert "whether the device is kept busy" in found["not_checked"]


def test_float32_is_priced_by_the_products_alone(on_gpu):
    finding = only(on_gpu(*inspected(4, "float32"), framework="transformers"))
    assert (finding["cause"], finding["action"]) == (
        "precision",
        {"setting": "bf16", "value": True},
    )
    assert finding["speedup"] == pytest.approx(1 / (1 - 4 / 6.7 * (1 - 67 / 989)), rel=0.01)
    assert causes(on_gpu(*inspected(0.2, "float32"))) == []
    assert causes(on_gpu(*inspected(40, "bfloat16"))) == []


@pytest.mark.parametrize(("capability", "value"), [(8, "bf16-mixed"), (7, "16-mixed"), (6, None)])
def test_a_device_with_no_known_peak_goes_by_its_generation(on_gpu, capability, value):
    device = {"device_name": "GPU", "compute_capability": capability, "framework": "lightning"}
    found = on_gpu(*inspected(1, "float32"), **device)["findings"]
    assert [(f["action"]["value"], f["speedup"]) for f in found] == [(value, None)] * bool(value)


def test_recomputation_is_a_finding_only_with_memory_to_spare(on_gpu):
    lines = inspected(40, "bfloat16", recomputed=1 / 3)
    finding = only(on_gpu(*lines, memory(14, 20), framework="transformers"))
    assert finding["action"] == {"setting": "gradient_checkpointing", "value": False}
    assert finding["speedup"] == pytest.approx(4 / 3, rel=0.01)
    assert causes(on_gpu(*lines, memory(14, 35))) == []


def clocked(mhz, reason=None):
    throttled = {f"throttled/{r}": 100 * (r == reason) for r in ("heat", "power_cap", "hardware")}
    return gauges({"clock_mhz/cores": mhz, **throttled})


def test_throttling_is_the_reason_for_a_slow_rank(on_gpu):
    us = {name: lambda rank, _, us=us: us * (1 + 0.5 * (rank == 2)) for name, us in BASE_US.items()}

    def by_rank(rank):
        return [clocked(1200, "heat") if rank == 2 else clocked(1800, "power_cap")]

    finding = only(on_gpu(sensors(), by_rank=by_rank, us=us, ranks=4))
    assert (finding["cause"], finding["ranks"]) == ("throttling", [2])
    assert "by heat 100% of the time, and runs at 1,200 MHz in place of 1,800" in finding["message"]
    assert finding["speedup"] == pytest.approx(1.5, rel=0.01)


def test_running_at_the_usual_power_limit_is_no_fault_but_a_lowered_one_is(on_gpu):
    assert causes(on_gpu(sensors(), clocked(1500, "power_cap"))) == []
    assert causes(on_gpu(sensors(), clocked(1500))) == []
    assert causes(on_gpu(sensors(350), clocked(1100, "power_cap"))) == [("throttling", [])]


def test_allocator_retries_count_only_while_they_go_on(on_gpu):
    finding = only(on_gpu(gauges({"allocator_retries": [step // 5 for step in STEPS]})))
    assert (finding["cause"], finding["evidence"]["retries"]) == ("allocator", 19)
    assert finding["action"]["setting"] == "PYTORCH_CUDA_ALLOC_CONF"
    assert causes(on_gpu(gauges({"allocator_retries": 40}))) == []


def test_cuda_graphs_that_are_recorded_again_and_again(on_gpu):
    def recordings(steps):
        line = {"kind": "compile", "seconds": 0.05, "trigger": "cudagraph_recording", "id": "0/0"}
        return [line | {"step": step} for step in steps for _ in range(2)]

    finding = only(on_gpu(*recordings(range(1, 100, 3))))
    assert (finding["cause"], finding["evidence"]) == ("compile", {"graph_recordings": 54})
    assert causes(on_gpu(*recordings([1, 2, 50, 51, 99]))) == []
