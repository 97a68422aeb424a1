"""Every setting, with its type, default and meaning."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import combinations
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SerializerFunctionWrapHandler,
    ValidationError,
    field_validator,
    model_serializer,
    model_validator,
)

from perfkit.core.errors import PerfKitError
from perfkit.settings import values
from perfkit.settings.environment import OFF_WORDS, USUAL_HANG_AFTER_S

Flag = Annotated[bool, BeforeValidator(values.flag)]
WholeNumber = Annotated[int, BeforeValidator(values.whole_number)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Folder = Annotated[str | None, BeforeValidator(values.folder)]

UNTIL_THE_END = -1


class _Block(BaseModel):
    """Takes keys as people write them, and refuses a bad value with one line."""

    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)

    if not TYPE_CHECKING:  # Type checkers should go on seeing the fields as the signature.

        def __init__(self, /, **given):
            try:
                super().__init__(**values.known_keys(given, type(self).model_fields))
            except ValidationError as error:
                raise PerfKitError(_first_fault(error)) from None


def _first_fault(error: ValidationError) -> str:
    fault = error.errors()[0]
    if fault["type"] == "value_error":
        cause = str(fault["ctx"]["error"])
    else:
        cause = f"{fault['msg'].removeprefix('Input ')}, got {values.shown(fault['input'])}"
    return ": ".join([*map(str, fault["loc"]), cause])


class TraceWindow(_Block):
    """A span of steps to capture with the device's profiler, and how."""

    start: WholeNumber = Field(default=0, ge=0, description="The first step traced.")
    end: WholeNumber = Field(
        default=UNTIL_THE_END,
        description="The first step not traced. -1 runs to the end of training.",
    )
    ranks: Annotated[tuple[int, ...] | None, BeforeValidator(values.rank_list)] = Field(
        default=None, description="The ranks that trace: a list, or `all`."
    )
    level: Annotated[str, BeforeValidator(values.level)] = Field(
        default="level0",
        description="NPU only. Detail: `level_none`, `level0`, `level1` or `level2`.",
    )
    export: Annotated[tuple[str, ...], BeforeValidator(values.exports)] = Field(
        default=("text",), description="NPU only. The output's form: `text`, `db` or `both`."
    )
    dir: Folder = Field(default=None, description="Where traces go, if not in the run folder.")
    with_cpu: Flag = Field(
        default=False, description="On an NPU, trace the host too. Elsewhere it always is."
    )
    with_stack: Flag = Field(default=False, description="Record each operator's Python stack.")
    with_memory: Flag = Field(default=False, description="Record allocations.")
    record_shapes: Flag = Field(default=False, description="Record operators' input shapes.")
    data_simplification: Flag = Field(
        default=False, description="NPU only. Delete raw data once it has been parsed."
    )
    on_slowdown: Flag = Field(
        default=False,
        description="Capture a trace with these options when steps get slower and stay so. "
        "Without `start` or `end`, nothing else is scheduled.",
    )

    @property
    def scheduled(self) -> bool:
        """False for a window that only supplies the options for `on_slowdown`."""
        return not self.on_slowdown or bool({"start", "end"} & self.model_fields_set)

    @model_validator(mode="after")
    def _check_range(self) -> TraceWindow:
        if self.end != UNTIL_THE_END and self.end <= self.start:
            raise PerfKitError(
                f"end: should be after start ({self.start}), or -1 for the end of training, "
                f"got {self.end}"
            )
        return self

    @model_serializer(mode="wrap")
    def _dump(self, handler: SerializerFunctionWrapHandler) -> dict[str, Any]:
        # Read back, a dumped start or end would count as given and schedule the window.
        left_out = () if self.scheduled else ("start", "end")
        return {key: value for key, value in handler(self).items() if key not in left_out}


def _overlap(a: TraceWindow, b: TraceWindow) -> bool:
    """Whether some rank would trace some step for both. `a` starts no later than `b`."""
    share_a_step = a.end == UNTIL_THE_END or b.start < a.end
    return share_a_step and (not a.ranks or not b.ranks or not set(a.ranks).isdisjoint(b.ranks))


def _window(value: object, label: str = "") -> TraceWindow:
    if isinstance(value, TraceWindow):
        return value
    if not isinstance(value, Mapping):
        example = "{start: 10, end: 13}"
        raise PerfKitError(f"{label}expected a window such as {example}, got {values.shown(value)}")
    try:
        return TraceWindow(**{str(key): value[key] for key in value})
    except PerfKitError as error:
        raise PerfKitError(f"{label}{error}") from None


class Settings(_Block):
    """What to record and where to put it. `model_fields_set` names what was really given."""

    enabled: Flag = Field(default=True, description="Whether anything is recorded.")
    dir: Folder = Field(
        default=None,
        description="The run folder, `perfkit_runs/<date-time>` unless given. "
        "One that holds a run already gets a new attempt; nothing is overwritten.",
    )
    every_n: WholeNumber = Field(default=50, ge=1, description="Steps in one logging window.")
    hang_after_s: Annotated[Positive, BeforeValidator(values.number)] = Field(
        default=USUAL_HANG_AFTER_S,
        description="A rank that makes no progress for this many seconds is reported.",
    )
    upload: Annotated[str | None, BeforeValidator(values.upload_url)] = Field(
        default=None, repr=False, description="An fsspec URL that mirrors the run folder."
    )
    modules: Annotated[tuple[str, ...], BeforeValidator(values.patterns)] = Field(
        default=(), description="Name patterns of submodules whose forward is timed."
    )
    inspect: Flag = Field(
        default=True,
        description="Look at the operators of one steady micro-batch: their number, FLOPs and "
        "dtypes, and the heaviest modules. On an accelerator, also look for syncs in one step.",
    )
    peak_tflops: Annotated[Positive | None, BeforeValidator(values.optional_number)] = Field(
        default=None,
        description="One device's peak rate, for MFU. It wins over the table of known devices.",
    )
    ranges: Flag = Field(
        default=False, description="Emit phases and timers as NVTX or mstx ranges."
    )
    bandwidth: Flag = Field(
        default=False, description="Run the bandwidth probes once, before training."
    )
    trace: tuple[TraceWindow, ...] = Field(
        default=(), description="A trace window, or a list of them."
    )

    @field_validator("trace", mode="before")
    @classmethod
    def _read_windows(cls, value: Any) -> tuple[TraceWindow, ...]:
        if values.is_list(value):
            windows = tuple(_window(item, f"window {n}: ") for n, item in enumerate(value, 1))
        elif values.says_none(value) or value == {} or str(value).lower() in OFF_WORDS:
            windows = ()
        else:
            windows = (_window(value),)
        # Two profilers at once can crash the process.
        in_order = sorted((w for w in windows if w.scheduled), key=lambda w: w.start)
        for a, b in combinations(in_order, 2):
            if _overlap(a, b):
                raise PerfKitError(
                    f"the windows ({a.start}, {a.end}) and ({b.start}, {b.end}) overlap on a rank"
                )
        return windows

    def as_record(self) -> dict[str, Any]:
        """Every setting, ready for JSON and safe to share."""
        record = self.model_dump(mode="json")
        record["upload"] = self.upload and values.without_secrets(self.upload)
        return record


def merge(a: Settings, b: Settings) -> Settings:
    """`a`, with each setting that `b` was given taken from `b`. Lists are replaced, not joined."""
    return a.model_copy(update={name: getattr(b, name) for name in b.model_fields_set})
