"""The record's lines on a lack of memory."""

from typing import Literal

from typing_extensions import TypedDict

from perfkit.runs.fields import Amount, Count, Flag, Text


class OutOfMemoryLine(TypedDict):
    """The allocation that failed and ended the run. Sizes are of the place that it was asked of."""

    kind: Literal["out_of_memory"]
    place: Literal["host", "device"]
    step: Count
    phase: Text
    where: Text | None
    asked_bytes: Amount | None
    #: Of the batch's first array.
    shape: list[Count] | None
    usual_shape: list[Count] | None
    in_use_bytes: Count | None
    free_bytes: Count | None
    #: Reserved by the allocator, in pieces that are too small.
    unused_bytes: Count | None
    parameter_bytes: Count
    gradient_bytes: Count
    optimizer_bytes: Count
    #: What was in use as some steps began, the first among them: the step and the bytes.
    between_steps: list[tuple[Count, Count]]


class MemoryLimitLine(TypedDict):
    """The job's memory is near what it may use, or no longer is. A kill leaves no other word."""

    kind: Literal["memory_limit"]
    step: Count
    is_near: Flag
    used_bytes: Count
    limit_bytes: Count
