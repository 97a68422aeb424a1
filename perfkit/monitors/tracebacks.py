"""What an error's traceback shows of the step that it ended. The ledger has unwound by then."""

from __future__ import annotations

import re
import traceback
from collections.abc import Mapping
from typing import Any

from perfkit.core import locations

# By the name of a library's function. The outermost of these decides.
_AROUND = {
    "validation": "_evaluation_step _on_evaluation_epoch_end evaluation_loop",
    "checkpoint": "save_checkpoint _save_checkpoint save_state save_model _save",
    "generation": "generate",
}
# Of these the innermost does, since Lightning runs forward inside the optimizer's step.
_INNERMOST = {
    "backward": "_engine_run_backward backward",
    "forward": "training_step compute_loss",
    "h2d": "send_to_device move_data_to_device _prepare_input",
    "callbacks": "_call_callback_hooks call_event",
    "data": "_next_data get_batch_samples",
}
_OPTIMIZERS = ("torch/optim/", "torch/nn/utils/clip_grad.py")
# A loader's worker sends its traceback as text.
_WORKERS_LINE = re.compile(r'File "(.+)", line (\d+), in (\S+)')


def phase_of(error: BaseException) -> str:
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    codes = [code for code in codes if not locations.is_ours(code.co_filename)]
    for code in codes:
        is_users = locations.owner_of(code.co_filename) == locations.USER
        if not is_users and (phase := _named(_AROUND, code.co_name)):
            return phase
    for code in reversed(codes):
        if phase := _named(_INNERMOST, code.co_name):
            return phase
        is_optimizer = locations.short_path(code.co_filename).startswith(_OPTIMIZERS)
        if is_optimizer or code.co_name == "optimizer_step":
            return "optimizer"
    return "forward" if any(code.co_name == "_call_impl" for code in codes) else "other"


def _named(phases: Mapping[str, str], function: str) -> str | None:
    return next((phase for phase, names in phases.items() if function in names.split()), None)


def line_of(error: BaseException, callers: frozenset[int]) -> str | None:
    """The user's innermost line, or a library's. `callers`, such as of `fit`, explain nothing."""
    for file, line, function in reversed(_WORKERS_LINE.findall(str(error))):
        if locations.owner_of(file) == locations.USER:
            return locations.describe(file, int(line), function)
    steps = list(traceback.walk_tb(error.__traceback__))[::-1]
    inside = [(frame.f_code, 0, line) for frame, line in steps if id(frame) not in callers]
    plain = [each for each in inside if not locations.is_ours(each[0].co_filename)]
    innermost = (locations.describe(code.co_filename, at, code.co_name) for code, _, at in plain)
    return locations.blame(inside) or next(innermost, None)


def batch_in(error: BaseException, variables: Mapping[str, str]) -> Any:
    """`variables` has, by a function of the framework's, the name of its batch."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        code = frame.f_code
        if code.co_name in variables and locations.owner_of(code.co_filename) != locations.USER:
            batch = frame.f_locals.get(variables[code.co_name])
            if batch is not None:
                return batch
    return None
