"""What the record cannot show, so that a run with no finding is not taken to be fast."""

from __future__ import annotations

from perfkit.analysis import device, setup, startup, workers_summary
from perfkit.analysis.samples import Samples
from perfkit.analysis.step_times import StepTimes
from perfkit.core.stages import UNSEEN
from perfkit.runs.inspection_line import InspectionLine
from perfkit.runs.lines import CallsLine
from perfkit.runs.syncs_line import SyncsLine


def not_checked(times: StepTimes, samples: Samples) -> list[str]:
    record = times.run.ranks[0]
    has_stacks = bool(samples.rows and record.lines_of(CallsLine))
    switches = ", ".join(setup.costly_switches(setup.recorded(record)))
    system = record.header["environment"].get("system", "Linux")
    unseen = {
        "whether the model's operators could be faster or fewer": True,
        "whether the device is kept busy": not (times.is_on_cpu or device.has_lag(times)),
        "lines that wait for the device": device.has_lag(times) and not record.lines_of(SyncsLine),
        "metrics, hooks and logging inside forward": not (times.is_on_cpu and has_stacks),
        "operator counts and FLOPs": not record.lines_of(InspectionLine),
        **dict.fromkeys(workers_summary.unseen(times.run), True),
        f"waits for the GIL or for a core ({system} does not tell them)": system != "Linux",
        f"the full cost of what is switched on ({switches})": bool(switches),
        "start-up": startup.stage_s(record, UNSEEN) >= (startup.startup_s(record) or 0) / 2,
    }
    return [what for what, is_unseen in unseen.items() if is_unseen]
