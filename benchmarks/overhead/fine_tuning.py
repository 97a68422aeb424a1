"""All that perfkit costs a real fine-tuning: LoRA on distilgpt2, with a loader worker.

Two runs of such a job differ by several percent, far more than the target. So the cost is measured
where it arises, in one run: on perfkit's threads, and in its code on the training thread.
"""

from __future__ import annotations

import argparse
import cProfile
import json
import pstats
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.overhead.arms import LOG_TAIL_CHARACTERS, BenchmarkError, child_environment
from benchmarks.overhead.tables import Target, print_table, under

_MODEL = "distilbert/distilgpt2"
# The steps in which threads are timed, and then those in which the training thread is profiled.
_FIRST_STEADY, _LAST_STEADY, _PROFILED = 10, 250, 50
_MOST_PERCENT, _MOST_ONCE_S = 0.5, 2.0


def whole_cost(options: argparse.Namespace) -> Iterator[Target]:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", __name__]
        done = subprocess.run(command, cwd=folder, env=child_environment(), capture_output=True)
        if done.returncode:
            raise BenchmarkError(done.stderr.decode(errors="replace")[-LOG_TAIL_CHARACTERS:])
        step_s, steady_s, once_s = json.loads(Path(folder, "figures").read_text())
    rows = [(part, f"{s * 1e6:,.0f}", f"{100 * s / step_s:.2f}") for part, s in steady_s.items()]
    print_table(f"In each step of {step_s * 1e3:.0f} ms", ("Where", "µs", "%"), rows)
    print_table("Once in a run", ("What", "s"), [(k, f"{s:.2f}") for k, s in once_s.items()])
    percent = 100 * sum(steady_s.values()) / step_s
    yield under("fine-tuning: cost of steady steps, %", percent, _MOST_PERCENT, ".2f")
    yield under("fine-tuning: cost once, s", sum(once_s.values()), _MOST_ONCE_S, ".2f")


class _Texts:
    """Tokenized in the worker."""

    def __init__(self, tokenizer: Any) -> None:
        from pydoc_data.topics import topics

        self._tokenizer, self._text = tokenizer, " ".join(" ".join(topics.values()).split())

    def __len__(self) -> int:
        return 2 * (_LAST_STEADY + _PROFILED)

    def __getitem__(self, index: int) -> Any:
        text = self._text[400 * index :][:600]
        return self._tokenizer(text, return_tensors="pt").input_ids[0, :64]


def _our_threads_cpu_s() -> float:
    from perfkit.core import thread_clocks

    ours = (thread for thread in threading.enumerate() if thread.name.startswith("perfkit"))
    return sum(thread_clocks.cpu_s(thread.native_id) or 0 for thread in ours)


def _own_time_s(profile: cProfile.Profile) -> float:
    """In our functions and the built-in ones that they call. The profiler's cost is in it too."""
    from perfkit.core.locations import is_ours

    total_s = 0.0
    for (file, _, name), (_, _, own_s, _, callers) in pstats.Stats(profile).stats.items():
        if is_ours(file):
            total_s += own_s
        elif file == "~" and "builtins.next" not in name:
            total_s += sum(each[2] for (caller, _, _), each in callers.items() if is_ours(caller))
    return total_s


def _train() -> None:
    import peft
    import torch
    import transformers
    from accelerate import Accelerator

    lora = peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(_MODEL), lora)
    texts: Any = _Texts(transformers.AutoTokenizer.from_pretrained(_MODEL))
    accelerator = Accelerator(cpu=True)
    model, optimizer, loader = accelerator.prepare(
        model.train(),
        torch.optim.AdamW(p for p in model.parameters() if p.requires_grad),
        torch.utils.data.DataLoader(texts, batch_size=2, num_workers=1),
    )
    began_s = time.perf_counter()
    from accelerate_perfkit import attach

    imported_s = time.perf_counter()
    handle = attach(accelerator, dir="run")
    batches = iter(loader)  # The run starts here, and the worker with the first fetch.
    set_up_s = time.perf_counter()
    profile, marks = cProfile.Profile(), []
    for step, tokens in enumerate(batches):
        if step in (_FIRST_STEADY, _LAST_STEADY):
            marks.append((time.perf_counter(), _our_threads_cpu_s()))
        if step == _LAST_STEADY:
            profile.enable()
        accelerator.backward(model(tokens, labels=tokens).loss)
        optimizer.step()
        optimizer.zero_grad()
    profile.disable()
    trained_s = time.perf_counter()
    handle.finish()
    closed_s = time.perf_counter()

    from perfkit import read_report

    report = read_report("run")
    assert report["model"]["inspected_step"] < _FIRST_STEADY and report["workers"]
    step_s, threads_s = (
        (b - a) / (_LAST_STEADY - _FIRST_STEADY) for a, b in zip(*marks, strict=True)
    )
    left_out = report["traced"]
    steady_s = {"perfkit's threads": threads_s, "training thread": _own_time_s(profile) / _PROFILED}
    once_s = {
        "importing perfkit": imported_s - began_s,
        "set-up, with the search for a teacher": set_up_s - imported_s,
        "perfkit's threads, before the steady steps": marks[0][1],
        "the inspected step, beyond a usual one": left_out["wall_s"] - left_out["steps"] * step_s,
        "the closing report and its page": closed_s - trained_s,
    }
    Path("figures").write_text(json.dumps([step_s, steady_s, once_s]))


if __name__ == "__main__":
    _train()
