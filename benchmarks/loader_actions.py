"""Follow the `action` of loader-bound runs, and compare the gain with the one predicted."""

import contextlib
import io
import statistics
import sys
import tempfile
import warnings

import torch
from torch.utils.data import DataLoader

from benchmarks.overhead.tables import print_table
from tests.rigs.loading import Model, Photos, Planted, train

_PAIRS, _BATCH_SIZE, _MOST_ERROR, _MOST_POINTS = 3, 4, 0.2, 10
_ON_A_DEVICE, _ON_A_CORE = {"device_s": 0.02}, {"compute_s": 0.02}
#: The dataset, the loader's settings, the model's, and the epochs.
CASES = {
    "slow storage, no workers": (Planted(320, sleep_s=0.015), {}, _ON_A_DEVICE, 1),
    "slow storage, one worker": (Planted(320, sleep_s=0.02), {"num_workers": 1}, _ON_A_CORE, 1),
    "JPEG files, no workers": (Photos(600, 640), {}, _ON_A_CORE, 1),
    "JPEG files, one worker": (Photos(600, 900), {"num_workers": 1}, {"device_s": 0.01}, 1),
    "Python, no workers": (Planted(400, compute_s=0.008), {}, _ON_A_DEVICE, 1),
    "storage and Python": (Planted(320, 0.004, 0.012), {"num_workers": 1}, _ON_A_DEVICE, 1),
    "short epochs": (Planted(32, sleep_s=0.002), {"num_workers": 4}, {"device_s": 0.005}, 20),
    "rare slow samples": (
        Planted(640, sleep_s=0.001, slow_every=81, slow_s=0.3),
        {"num_workers": 2},
        _ON_A_DEVICE,
        1,
    ),
    "too many workers": (Planted(400, compute_s=0.015), {"num_workers": 8}, _ON_A_DEVICE, 1),
}


def _train(folder, case, **changed):
    dataset, settings, model, epochs = case
    loader = DataLoader(dataset, _BATCH_SIZE, **settings | changed)
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        return train(folder, loader, Model(**model), epochs)


def _points_off(batches, report):
    """Against the samples' own stopwatch, which leaves out collating and a new worker's set-up."""
    cpu_s, slept_s, wall_s = torch.cat(batches).sum(0).tolist()
    workers = report["workers"]["training"]
    errors = (
        workers["computing_share"] - cpu_s / wall_s,
        workers["blocked_share"] - slept_s / wall_s,
    )
    return 100 * max(map(abs, errors))


def _try(case):
    with tempfile.TemporaryDirectory() as folder:
        batches, _, report = _train(folder, case)
    finding = next(iter(report["findings"]), None)
    if not (finding and finding["action"]):
        return None
    changed = {finding["action"]["setting"]: finding["action"]["value"]}
    gains = [_train(None, case)[1] / _train(None, case, **changed)[1] for _ in range(_PAIRS)]
    is_timed = (
        isinstance(case[0], Planted)
        and report["workers"]
        and not case[0].slow_every
        and case[3] == 1
    )
    points = _points_off(batches, report) if is_timed else None
    return changed, finding["evidence"]["action_speedup"], statistics.median(gains), points


def main():
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "This DataLoader will create")
    _train(None, (Planted(8), {}, {}, 1))
    rows, met = [], True
    for name, case in CASES.items():
        if not any(part in name for part in sys.argv[1:] or [""]):
            continue
        if not (result := _try(case)):
            rows.append((name, "**none**", "", "", "", ""))
            met = False
            continue
        changed, predicted, measured, points = result
        error = predicted / measured - 1
        is_met = abs(error) <= _MOST_ERROR and (points or 0) <= _MOST_POINTS
        met &= is_met
        action = ", ".join(f"`{setting}={value}`" for setting, value in changed.items())
        off = "" if points is None else f"{points:.0f}"
        verdict = f"{error:+.0%}{'' if is_met else ' **miss**'}"
        rows.append((name, action, f"{predicted:.2f}", f"{measured:.2f}", verdict, off))
    headings = ("Run", "Action", "Predicted", "Measured", "Error", "Shares off by, points")
    print_table("Following the action", headings, rows)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
