"""Each kind of line in a rank's record. Writers build these, and the reader checks against them.

A field that is `NotRequired` may be missing from older records, and is dropped if it is damaged.
A line that lacks any other field is skipped. Fields that are not named here are kept.
"""

from typing import Annotated, Literal

from pydantic import Field, OnErrorOmit
from typing_extensions import NotRequired, TypedDict

from perfkit.runs.fields import (
    LARGEST_NUMBER,
    Amount,
    CallNode,
    Clock,
    Columns,
    Count,
    Flag,
    Integer,
    Number,
    Positive,
    Text,
)
from perfkit.runs.groups_line import GroupState, LostPeerLine
from perfkit.runs.holder_line import HolderLine
from perfkit.runs.inspection_line import InspectionLine
from perfkit.runs.out_of_memory_line import MemoryLimitLine, OutOfMemoryLine
from perfkit.runs.startup_row import StartupRow
from perfkit.runs.syncs_line import SyncsLine
from perfkit.runs.traffic_line import TrafficLine
from perfkit.runs.workers_line import FetchesLine, GilLine, WorkerMemoryLine, WorkersLine
from perfkit.runs.workload_line import WorkloadLine

# A damaged count must not be taken as a size to allocate.
_MOST_STEPS_IN_A_LINE = 1_000_000
_MOST_RANKS = 1 << 20
#: Ranks run the same code, so only the first few write `calls` lines.
RANKS_WITH_CALLS = 8


class RecordedSettings(TypedDict, total=False):
    """Those that a reader uses. The line has them all."""

    every_n: OnErrorOmit[Positive]
    hang_after_s: OnErrorOmit[Amount | None]
    peak_tflops: OnErrorOmit[Annotated[Amount, Field(gt=1 / LARGEST_NUMBER)] | None]


_Class = TypedDict("_Class", {"class": OnErrorOmit[Text]}, total=False)


class Optimizer(_Class, total=False):
    #: None for an optimizer that has no such option.
    fused: OnErrorOmit[Flag | None]


class Environment(TypedDict, total=False):
    framework: OnErrorOmit[Text]
    ranks_per_replica: OnErrorOmit[Positive]
    host: OnErrorOmit[Text]
    system: OnErrorOmit[Text]
    pid: OnErrorOmit[Annotated[Positive, Field(lt=1 << 31)]]
    device: OnErrorOmit[Text]
    device_name: OnErrorOmit[Text | None]
    #: NVIDIA's major number.
    compute_capability: OnErrorOmit[Count | None]
    device_memory_bytes: OnErrorOmit[Count | None]
    cores: OnErrorOmit[Positive]
    #: A mask of the cores, in hexadecimal.
    affinity: OnErrorOmit[Annotated[str, Field(pattern="^[0-9a-f]{1,2048}$")]]
    #: The cgroup's limits.
    quota_cores: OnErrorOmit[Amount | None]
    memory_limit_bytes: OnErrorOmit[Count | None]
    scheduler: OnErrorOmit[Text | None]
    host_cores: OnErrorOmit[Positive | None]
    threads: OnErrorOmit[Positive]
    parallelism: OnErrorOmit[Text | None]
    pipeline_stage: OnErrorOmit[Count]
    parameters: OnErrorOmit[Count]
    host_memory_bytes: OnErrorOmit[Count]
    interop_threads: OnErrorOmit[Positive]
    gc_frozen: OnErrorOmit[Flag]
    versions: OnErrorOmit[dict[Text, Text]]
    optimizers: OnErrorOmit[list[Optimizer]]
    strategy: OnErrorOmit[Text]
    precision: OnErrorOmit[Text | None]
    accumulation: OnErrorOmit[Count]


class GaugeLabel(TypedDict):
    title: Text
    unit: Text


class Interval(TypedDict):
    """The framework's setting for how often something is done, and its value."""

    setting: Text
    value: Positive


class HeaderLine(TypedDict):
    kind: Literal["header"]
    format: Positive
    #: Tells this attempt from one of the same name on another host's disk.
    id: NotRequired[OnErrorOmit[Text]]
    rank: NotRequired[Count]
    world_size: Annotated[Positive, Field(lt=_MOST_RANKS + 1)]
    started: NotRequired[OnErrorOmit[Text]]
    first_step: NotRequired[OnErrorOmit[Count]]
    last_step: NotRequired[OnErrorOmit[Count | None]]
    skipped_batches: NotRequired[OnErrorOmit[Count]]
    hydra_folder: NotRequired[OnErrorOmit[Text | None]]
    settings: RecordedSettings
    environment: Environment
    #: What the framework calls a setting of PyTorch's, or None if it has no such setting.
    setting_names: NotRequired[OnErrorOmit[dict[Text, Text | None]]]
    #: By phase.
    intervals: NotRequired[OnErrorOmit[dict[Text, Interval]]]
    gauges: NotRequired[OnErrorOmit[dict[Text, GaugeLabel]]]


class StartLine(TypedDict):
    kind: Literal["start"]
    startup_s: Number
    #: When wall time began, as a Unix time.
    at_s: NotRequired[OnErrorOmit[Amount]]
    rows: NotRequired[OnErrorOmit[list[StartupRow]]]


class JoinedLine(TypedDict):
    kind: Literal["joined"]
    #: The one in rank 0's header.
    id: Text


class Loader(_Class, total=False):
    """One that is no `DataLoader` has only its class."""

    num_workers: OnErrorOmit[Count]
    #: Where the dataset's fetch, and any `collate_fn` of the user's, are defined.
    where: OnErrorOmit[Text | None]
    #: In a loop of the user's, the line that began the first pass that was trained on.
    iterated_at: OnErrorOmit[Text]
    dataset: OnErrorOmit[Text]
    iterable: OnErrorOmit[Flag]
    batch_size: OnErrorOmit[Count | None]
    pin_memory: OnErrorOmit[Flag]
    persistent_workers: OnErrorOmit[Flag]
    prefetch_factor: OnErrorOmit[Count | None]


class LoaderLine(Loader):
    kind: Literal["loader"]


class StepsLine(TypedDict):
    kind: Literal["steps"]
    clock: Clock
    first_step: Count
    n: Annotated[Positive, Field(lt=_MOST_STEPS_IN_A_LINE + 1)]
    us: Columns
    facts: Columns


class TailLine(TypedDict):
    """The time after the last finished step."""

    kind: Literal["tail"]
    clock: Clock
    us: dict[Text, Integer]


class BetweenCellsLine(TypedDict):
    kind: Literal["between_cells"]
    step: Count
    seconds: Amount


class Histogram(TypedDict):
    count: Positive
    total_s: Amount
    min_s: Number
    max_s: Amount
    buckets: list[Annotated[int, Field(strict=True, ge=-2_000, le=2_000)]]
    counts: list[Count]


class TimersLine(TypedDict):
    kind: Literal["timers"]
    #: By name and clock.
    timers: dict[Text, dict[Text, Histogram]]


class CountsLine(TypedDict):
    kind: Literal["counts"]
    name: Text
    steps: list[Count]
    values: list[Number]
    in_validation: Number


class GaugesLine(TypedDict):
    kind: Literal["gauges"]
    steps: list[Count]
    values: dict[Text, list[Number | None]]


class MemoryLine(TypedDict):
    """The memory gauges have a line of their own."""

    kind: Literal["memory"]
    steps: list[Count]
    bytes: dict[Text, list[Count | None]]


class HostPeakLine(TypedDict):
    kind: Literal["host_peak"]
    bytes: Count
    is_lower_bound: Flag


class LoadLine(TypedDict):
    kind: Literal["load"]
    seconds: Amount
    host_available_bytes: Count
    process_cpu_s: NotRequired[OnErrorOmit[Number]]
    idle_core_s: NotRequired[OnErrorOmit[Number]]
    #: The time for which the training thread was ready to run and had no core.
    queued_s: NotRequired[OnErrorOmit[Number]]
    #: The time for which the cgroup was held back by its quota, summed over the cores.
    throttled_s: NotRequired[OnErrorOmit[Number]]


class SensorsLine(TypedDict):
    """What the device's gauges are to be read against."""

    kind: Literal["sensors"]
    #: Whether utilisation is the share of the time in which a kernel ran.
    counts_kernel_time: Flag
    max_clock_mhz: Amount | None
    power_limit_watts: Amount | None
    usual_power_limit_watts: Amount | None


class StacksLine(TypedDict):
    kind: Literal["stacks"]
    #: The step if it was a long one, the slot, the line and the seconds.
    rows: list[tuple[Count | None, Text, Text, Amount]]


class CallsLine(TypedDict):
    """Whole stacks. They form a tree, and each line adds the nodes that are new."""

    kind: Literal["calls"]
    #: The number of the first of `nodes`.
    first: Count
    nodes: list[CallNode]
    #: The step if it was no usual one, the slot, the innermost node, the seconds and the samples.
    #: A collection's slot names the phase that it interrupted, as in `gc/data`.
    rows: list[tuple[Count | None, Text, Count, Amount, Positive]]


class UnusedGradients(TypedDict):
    #: The one that has most of them: a child's name, or such as "a ResNet" for another model.
    module: Text
    parameters: Count
    #: Of all the parameters that get a gradient.
    share: Amount


class DiscardedGradients(UnusedGradients):
    """The share is of all backward passes' gradients."""

    #: The other modules that have many of them.
    others: list[Text]


class RecordedSetup(TypedDict, total=False):
    anomaly_detection: OnErrorOmit[Flag]
    deterministic: OnErrorOmit[Flag]
    cudnn_benchmark: OnErrorOmit[Flag]
    launch_blocking: OnErrorOmit[Flag]
    debug_modes: OnErrorOmit[list[Text]]
    #: None without DDP.
    find_unused_parameters: OnErrorOmit[Flag | None]
    all_reduces_per_update: OnErrorOmit[Amount | None]
    activation_checkpointing: OnErrorOmit[Flag]
    attention: OnErrorOmit[Text | None]
    compiled: OnErrorOmit[Flag]
    trainable_parameters: OnErrorOmit[Count]
    generation_cache: OnErrorOmit[Flag | None]
    #: In tables that get dense gradients, and that no other layer shares.
    embedding_parameters: OnErrorOmit[Count | None]
    unused_gradients: OnErrorOmit[UnusedGradients | None]
    #: Set to None before their optimizer steps.
    discarded_gradients: OnErrorOmit[DiscardedGradients | None]
    #: The longest span in which a profiler of the user's was recording at every look.
    profiled_steps: OnErrorOmit[Count | None]
    #: The half-precision ones that the CPU has no fast products for.
    emulated_dtypes: OnErrorOmit[list[Text] | None]
    #: The ranks along each dimension, by its name.
    mesh: OnErrorOmit[dict[Text, Positive] | None]
    #: DeepSpeed's.
    zero_stage: OnErrorOmit[Count | None]
    overlap_comm: OnErrorOmit[Flag | None]


class SetupLine(RecordedSetup):
    """Any of the fields. A later value replaces an earlier one."""

    kind: Literal["setup"]


class CompileLine(TypedDict):
    kind: Literal["compile"]
    step: Count
    seconds: NotRequired[OnErrorOmit[Amount]]
    trigger: NotRequired[OnErrorOmit[Text]]
    id: NotRequired[OnErrorOmit[Text | None]]


class CollectivesLine(TypedDict):
    kind: Literal["collectives"]
    step: NotRequired[OnErrorOmit[Count]]
    #: How many were issued in each phase, and are a part of its time.
    inside: dict[Text, Count]
    #: Whether all others have slots of their own.
    rest_are_timed: NotRequired[OnErrorOmit[Flag]]


class StuckLine(TypedDict):
    kind: Literal["stuck"]
    #: Numbers the times that the rank has been stuck.
    spell: Count
    step: Count
    phase: Text
    #: Since the last boundary or batch, and since the last step ended.
    idle_s: Amount
    step_s: Amount
    where: NotRequired[OnErrorOmit[Text | None]]
    collectives: NotRequired[OnErrorOmit[Count | None]]
    out_of_data: NotRequired[OnErrorOmit[Flag]]
    passes: NotRequired[OnErrorOmit[Count]]
    between_cells: NotRequired[OnErrorOmit[Flag]]
    #: These three are there once a rank with peers has made no progress for `hang_after_s`.
    #: The groups with an unfinished call are in the order in which those calls were made.
    groups: NotRequired[OnErrorOmit[list[GroupState]]]
    #: `backward` or `p2p`, by the stack.
    blocked_in: NotRequired[OnErrorOmit[Text | None]]
    #: Whether it has issued a collective since it was last looked at.
    is_moving: NotRequired[OnErrorOmit[Flag]]
    #: By thread, innermost first.
    stacks: NotRequired[OnErrorOmit[dict[Text, list[Text]]]]


class MovedLine(TypedDict):
    kind: Literal["moved"]
    step: NotRequired[OnErrorOmit[Count]]
    spell: Count


TraceStatus = Literal["planned", "captured", "not_reached", "refused", "no_trace"]


class TraceOutcome(TypedDict, total=False):
    first_step: OnErrorOmit[Count]
    steps: OnErrorOmit[Count]
    path: OnErrorOmit[Text]
    reason: OnErrorOmit[Text | None]
    note: OnErrorOmit[Text | None]


class TraceLine(TraceOutcome):
    kind: Literal["trace"]
    #: The trace window's number, which is the same on every rank.
    window: Count
    trigger: NotRequired[OnErrorOmit[Text]]
    start: Count
    end: NotRequired[Count | None]
    status: TraceStatus


class ProbedRank(TypedDict):
    rank: NotRequired[OnErrorOmit[Count]]
    host: Text
    device: Text
    device_name: Text | None


class RankBandwidth(TypedDict):
    rank: NotRequired[OnErrorOmit[Count]]
    gb_per_s: Amount
    min_gb_per_s: NotRequired[OnErrorOmit[Amount]]
    max_gb_per_s: NotRequired[OnErrorOmit[Amount]]


class ProbeResult(TypedDict):
    kind: Text
    pinned: Flag | None
    size_bytes: Count
    dtype: NotRequired[OnErrorOmit[Text]]
    device: NotRequired[OnErrorOmit[Text]]
    clock: NotRequired[OnErrorOmit[Clock]]
    repeats: Count
    gb_per_s: Amount
    min_gb_per_s: Amount
    max_gb_per_s: Amount
    bus_gb_per_s: Amount | None
    ranks: list[RankBandwidth]
    slow_ranks: list[Count]


class SkippedProbe(TypedDict):
    kind: Text
    pinned: NotRequired[OnErrorOmit[Flag | None]]
    reason: Text


class Bandwidth(TypedDict):
    """What `perfkit bandwidth --json` prints."""

    world_size: Positive
    ranks: Annotated[list[ProbedRank], Field(min_length=1)]
    probes: list[ProbeResult]
    skipped: list[SkippedProbe]
    notes: list[Text]


class BandwidthLine(Bandwidth):
    kind: Literal["bandwidth"]


class TimedModule(TypedDict):
    name: Text
    #: The nearest timed module that holds this one.
    inside: Text | None
    parameter_bytes: Count
    shared_bytes: Count


class ModulesLine(TypedDict):
    kind: Literal["modules"]
    #: In calling order.
    modules: list[TimedModule]
    model_bytes: Count


class NoteLine(TypedDict):
    kind: Literal["note"]
    message: Text


class OffLine(TypedDict):
    """A feature that had a fault, and was turned off."""

    kind: Literal["off"]
    part: Text
    reason: Text


class DroppedLine(TypedDict):
    kind: Literal["dropped"]
    what: Text
    count: Count


class EndLine(TypedDict):
    kind: Literal["end"]
    status: Literal["finished", "failed"]
    error: NotRequired[OnErrorOmit[Text | None]]
    #: Follows the last step written, so that a reader can tell when lines are missing.
    next_step: NotRequired[OnErrorOmit[Count]]


Line = (
    HeaderLine
    | StartLine
    | JoinedLine
    | LoaderLine
    | StepsLine
    | TailLine
    | BetweenCellsLine
    | TimersLine
    | CountsLine
    | GaugesLine
    | MemoryLine
    | HostPeakLine
    | LoadLine
    | StacksLine
    | CallsLine
    | WorkersLine
    | WorkerMemoryLine
    | FetchesLine
    | GilLine
    | SyncsLine
    | SensorsLine
    | SetupLine
    | CompileLine
    | CollectivesLine
    | TrafficLine
    | HolderLine
    | StuckLine
    | MovedLine
    | LostPeerLine
    | TraceLine
    | BandwidthLine
    | ModulesLine
    | InspectionLine
    | WorkloadLine
    | OutOfMemoryLine
    | MemoryLimitLine
    | NoteLine
    | OffLine
    | DroppedLine
    | EndLine
)
