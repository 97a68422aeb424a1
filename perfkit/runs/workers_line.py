"""The record's lines on loader workers, and on the other threads of a rank."""

from typing import Annotated, Literal, NamedTuple

from pydantic import Field
from typing_extensions import NotRequired, TypedDict

from perfkit.runs.fields import Amount, CallNode, Count, Flag, Text


class WorkerTotals(NamedTuple):
    """One worker's, since the last line."""

    batches: Count
    #: Those that took several times the loader's median.
    slow_batches: Count
    #: In all its batches: the wall time, the CPU time of the process and of the worker's own
    #: thread, and that thread's wait for a core.
    busy_s: Amount
    cpu_s: Amount
    own_cpu_s: Amount
    queued_s: Amount
    #: The CPU time of the thread that pickles batches and moves them to shared memory.
    handing_over_s: Amount
    alive_s: Amount
    median_s: Amount
    #: What the slow batches took beyond the median, and the longest of them.
    slow_s: Amount
    slowest_s: Amount


#: The innermost node, the part of the work, whether the batch was slow, the seconds, the samples.
WorkerSample = tuple[Count, Text, Flag, Amount, Count]


class WorkersLine(TypedDict):
    kind: Literal["workers"]
    trains: Flag
    dataset: Text
    workers: Annotated[list[WorkerTotals], Field(min_length=1)]
    #: As in `calls`. A rank's `workers` lines share one tree.
    first: NotRequired[Count]
    nodes: NotRequired[list[CallNode]]
    samples: NotRequired[list[WorkerSample]]


class WorkerMemoryLine(TypedDict):
    kind: Literal["worker_memory"]
    #: The step, the worker's pid, its private bytes, and its anonymous bytes, shared or not.
    readings: list[tuple[Count, Count, Count, Count]]


class FetchesLine(TypedDict):
    """The training thread's time in a few of its fetches."""

    kind: Literal["fetches"]
    seconds: Amount
    cpu_s: Amount
    queued_s: Amount


class GilLine(TypedDict):
    kind: Literal["gil"]
    #: Times when another thread was busy: the first and the last step, the seconds, and the most
    #: that the training thread can have waited for the GIL in them.
    spans: list[tuple[Count, Count, Amount, Amount]]
    #: The thread's name, its line, the library's function under that, its CPU seconds, and the
    #: seconds for which it was seen to run without the GIL.
    threads: list[tuple[Text, Text | None, Text | None, Amount, Amount]]
