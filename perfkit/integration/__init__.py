"""The one interface that adapters use. They say what happened, and touch no state of ours.

- `Training` is a recorded training, with a verb for each thing that a framework can report.
- `Attachment` and `Loop` follow a loop that the user wrote, where nothing reports anything.
- `Job` and `Loggers` describe the training that is about to start.
"""

from perfkit.core.dynamo import never_compile
from perfkit.core.guard import warn
from perfkit.core.heap import instances_of
from perfkit.core.job import TOPICS, Job
from perfkit.core.memory_errors import is_out_of_memory
from perfkit.core.models import Wrappers
from perfkit.core.patches import Function, preceded_by
from perfkit.core.phases import COLLECTIVES, CONTROL, DISPATCH
from perfkit.integration.attachment import Attachment, updates_so_far
from perfkit.integration.early_workers import EarlyWorkers
from perfkit.integration.handle import Handle, callers_in
from perfkit.integration.loop import Loop, Pass
from perfkit.integration.training import Training
from perfkit.publish.loggers import Loggers, Row, Sink, loggers_of
from perfkit.session.exit_hook import as_failure
from perfkit.session.result import RunResult
from perfkit.startup.watch import expect_training, stand_down

__all__ = [
    "COLLECTIVES",
    "CONTROL",
    "DISPATCH",
    "TOPICS",
    "Attachment",
    "EarlyWorkers",
    "Function",
    "Handle",
    "Job",
    "Loggers",
    "Loop",
    "Pass",
    "Row",
    "RunResult",
    "Sink",
    "Training",
    "Wrappers",
    "as_failure",
    "callers_in",
    "expect_training",
    "instances_of",
    "is_out_of_memory",
    "loggers_of",
    "never_compile",
    "preceded_by",
    "stand_down",
    "updates_so_far",
    "warn",
]
