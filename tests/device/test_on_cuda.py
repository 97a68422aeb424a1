"""Is the device busy? With real models on CUDA, against the kernel time of a Kineto trace.

`make test-gpu` runs these, and prints their figures.
"""

import time
from functools import partial
from importlib.util import find_spec

import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

from tests.device.jobs import STEADY_FROM, TRAINERS, Job

pytestmark = pytest.mark.gpu

_TRACED_STEPS = 5


class Encoder(nn.Module):
    def __init__(self, width, layers, dtype=torch.bfloat16, after_layer=id):
        super().__init__()
        layer = partial(nn.TransformerEncoderLayer, width, 8, 4 * width, 0.0, batch_first=True)
        self.layers = nn.ModuleList(layer() for _ in range(layers))
        self.width, self.dtype, self.after_layer = width, dtype, after_layer

    def forward(self, x):
        hidden = x.unsqueeze(-1).expand(-1, -1, self.width)
        with torch.autocast(x.device.type, self.dtype, enabled=self.dtype != torch.float32):
            for layer in self.layers:
                self.after_layer(hidden := layer(hidden))
        return hidden.float().square().mean()


def job_of(width, layers, length, load_s=0.0, steps=80, **model):
    model = partial(Encoder, width, layers, **model)
    return Job(model, "cuda", steps, load_s, torch.linspace(0, 1, length))


def work_on_the_host(_):
    time.sleep(0.002)


def read_and_work(hidden):
    hidden.sum().item()
    work_on_the_host(hidden)


#: With the cause that must lead the findings.
JOBS = {
    "busy": (partial(job_of, 2048, 8, 2048), None),
    "launch-bound": (partial(job_of, 64, 24, 16), "host_bound"),
    "sync-bound": (partial(job_of, 2048, 12, 2048, after_layer=read_and_work), "sync"),
    "loader-bound": (partial(job_of, 1024, 4, 512, load_s=0.08), "data"),
    "float32": (partial(job_of, 2048, 4, 1024, dtype=torch.float32, steps=40), "precision"),
}


@pytest.fixture(params=TRAINERS)
def trainer(request):
    pytest.importorskip(request.param)
    return request.param


def step_s(make, trainer):
    """With perfkit off, by the device's own events."""
    job, events = make(), []

    def stamp(_):
        events.append(torch.cuda.Event(enable_timing=True))
        events[-1].record()

    job.on_step = stamp
    job.run(trainer)
    torch.cuda.synchronize()
    return events[STEADY_FROM].elapsed_time(events[-1]) / 1e3 / (job.steps - STEADY_FROM - 1)


def kernels_s(make, trainer):
    """In one step. A trace slows the host, so it gives the kernels' time and not the idle share."""
    job, profiler = make(), profile(activities=[ProfilerActivity.CUDA])
    job.steps = STEADY_FROM + _TRACED_STEPS + 1

    def follow(step):
        if step in (STEADY_FROM, STEADY_FROM + _TRACED_STEPS):
            torch.cuda.synchronize()
            profiler.start() if step == STEADY_FROM else profiler.stop()

    job.on_step = follow
    job.run(trainer)
    kernels = [e for e in profiler.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    assert kernels
    return sum(each.time_range.elapsed_us() for each in kernels) / 1e6 / _TRACED_STEPS


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    """All before the first trace, after which CUPTI slows every launch."""
    found = {}
    for trainer in filter(find_spec, TRAINERS):
        for name, (make, _) in JOBS.items():
            found[trainer, name] = make().run(trainer, tmp_path_factory.mktemp("run"))
        mended = partial(JOBS["sync-bound"][0], after_layer=work_on_the_host)
        found[trainer, "gain"] = step_s(JOBS["sync-bound"][0], trainer) / step_s(mended, trainer)
    return found


@pytest.mark.parametrize("name", JOBS)
def test_the_idle_share_is_within_its_bounds_and_the_cause_is_told(reports, trainer, name):
    (make, cause), report = JOBS[name], reports[trainer, name]
    idle = max(1 - kernels_s(make, trainer) / (report["step_ms"]["mean"] / 1e3), 0)
    use = report["device"]
    causes = [each["cause"] for each in report["findings"] if each["cause"] != "startup"]
    low, high = use["idle_share"]["low"], use["idle_share"]["high"]
    print(
        f"\n{trainer}, {name}: idle {idle:.1%}, bounds {low:.1%} to {high:.1%}, utilisation "
        f"{use['utilisation']}, step {report['step_ms']['p50']:.1f} ms, findings {causes}"
    )
    # Even a full queue leaves a microsecond or two between kernels.
    assert low - 0.03 <= idle <= high + 0.05
    assert causes[:1] == [cause] * bool(cause)


def test_a_costly_sync_gets_its_line_and_its_price(reports, trainer):
    findings, measured = reports[trainer, "sync-bound"]["findings"], reports[trainer, "gain"]
    finding = next(each for each in findings if each["cause"] == "sync")
    predicted = 1 / (1 - finding["evidence"]["share"])
    print(f"\n{trainer}: a sync's predicted gain {predicted:.2f}, measured {measured:.2f}")
    assert finding["where"].endswith("in read_and_work")
    assert finding["evidence"]["count"] == 12
    assert predicted == pytest.approx(measured, rel=0.2)


def test_nvml_gives_its_readings(reports):
    pytest.importorskip("pynvml")
    report = reports["accelerate", "loader-bound"]
    print(f"\n{report['device']}\n{report['notes']}")
    assert 0 < report["device"]["utilisation"] < 0.7
    assert 0 < report["device"]["clock_mhz"] <= report["device"]["max_clock_mhz"]
    assert report["device"]["power_watts"] > 10
