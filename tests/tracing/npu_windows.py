"""Child process: windows against one version of torch_npu's profiler. Writes what it saw."""

import dataclasses
import json
import multiprocessing
import os
import sys
from pathlib import Path

from tests.rigs import real_npu_profiler

LEVELS = ("level_none", "level0", "level1", "level2")
EXPORTS = ("text", "db", "both")
# Two runs of ten steps hold every span, and two windows in one run.
SPANS = ([(0, 2), (5, 8)], [(1, 3), (7, -1)])


def main(version, folder):
    native = real_npu_profiler.install(version)
    from tests.tracing.hand_driven import Run

    seen = {}

    def train(name, steps=10, **settings):
        native.sessions, native.mstx = [], []
        run = Run(folder / name, device="npu", world_size=4, **settings).begin().train(steps).end()
        seen[name] = {
            "windows": run.windows,
            "sessions": [dataclasses.asdict(session) for session in native.sessions],
            "mstx": list(native.mstx),
        }

    multiprocessing.set_start_method("spawn")
    for level in LEVELS:
        for export in EXPORTS:
            options = {"level": level, "export": export, "with_cpu": True}
            for number, spans in enumerate(SPANS):
                windows = [{"start": start, "end": end, **options} for start, end in spans]
                train(f"{level}-{export}-{number}", trace=windows)
    flags = ("with_stack", "with_memory", "record_shapes", "data_simplification")
    train("flags", trace={"end": 1, **dict.fromkeys(flags, True)})
    train("lr=0.1,a+b", trace={"end": 1})
    train("ends-in-warm-up", steps=4, trace={"start": 5, "end": 8})
    train("ends-as-it-opens", steps=5, trace={"start": 5, "end": 8})
    train("ranges", steps=1, ranges=True)
    api = sys.modules["torch_npu.profiler"]
    config = api._ExperimentalConfig(aic_metrics=api.AiCMetrics.AiCoreNone, export_type="text")
    with api.profile(schedule=lambda step: api.ProfilerAction.NONE, experimental_config=config):
        train("rival", trace={"end": 1})
    os.environ["PROFILING_MODE"] = "dynamic"
    train("msprof", trace={"end": 1})
    seen["start_method"] = multiprocessing.get_start_method()
    seen["open_mstx"] = list(native.open_mstx)
    (folder / "seen.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
