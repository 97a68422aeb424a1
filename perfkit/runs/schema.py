"""The fields that a reader may count on in each kind of line.

The schemas are pydantic's core ones: they check a line in about a microsecond, and importing them
does not bring in the rest of pydantic.
"""

from __future__ import annotations

import json
import math
from typing import Any

from pydantic_core import SchemaValidator, ValidationError, from_json
from pydantic_core import core_schema as cs

Schema = Any

# A damaged count must not be taken as a size to allocate.
_MOST_STEPS_IN_A_LINE = 1_000_000
_MOST_RANKS = 1 << 20
# Beyond any real figure, and small enough that sums and products of them stay finite.
_LARGEST_NUMBER = 1e30
_LARGEST_COUNT = 1 << 53
# No field that we write is nested nearly this deep, and every later walk of one is recursive.
_DEEPEST = 20


def _whole(least: int, most: int) -> Schema:
    return cs.int_schema(strict=True, ge=least, le=most)


def _real(least: float) -> Schema:
    return cs.float_schema(strict=True, allow_inf_nan=False, ge=least, le=_LARGEST_NUMBER)


def _either(*choices: Schema) -> Schema:
    return cs.union_schema(list(choices), mode="left_to_right")


def _by_name(values: Schema) -> Schema:
    return cs.dict_schema(values_schema=values)


def _fields(optional: dict[str, Schema] | None = None, /, **required: Schema) -> Schema:
    """An optional field of the wrong type is dropped, and one that is not named here is kept."""
    fields = {name: cs.typed_dict_field(schema) for name, schema in required.items()}
    for name, schema in (optional or {}).items():
        or_dropped = cs.with_default_schema(schema, on_error="omit")
        fields[name] = cs.typed_dict_field(or_dropped, required=False)
    return cs.typed_dict_schema(fields, extra_behavior="allow")


def _equally_long(first: str, second: str, schema: Schema) -> Schema:
    def check(fields: dict[str, Any]) -> dict[str, Any]:
        if len(fields[first]) != len(fields[second]):
            raise ValueError(f"{first} and {second} differ in length")
        return fields

    return cs.no_info_after_validator_function(check, schema)


def _probes_fit_ranks(result: dict[str, Any]) -> dict[str, Any]:
    for probe in result["probes"]:
        if max(probe["slow_ranks"], default=0) >= min(len(probe["ranks"]), len(result["ranks"])):
            raise ValueError("a probe names a rank that is not there")
    return result


_list, _or_null = cs.list_schema, cs.nullable_schema
_TEXT = cs.is_instance_schema(str)  # Unlike `str_schema`, it takes a file name that is not UTF-8.
_FLAG = cs.bool_schema(strict=True)
_OBJECT = cs.is_instance_schema(dict)
_CLOCK = cs.literal_schema(["host", "device"])
_COUNT = _whole(0, _LARGEST_COUNT)
_POSITIVE = _whole(1, _LARGEST_COUNT)
_AMOUNT = _real(0)
_NUMBER = _either(_whole(-_LARGEST_COUNT, _LARGEST_COUNT), _real(-_LARGEST_NUMBER))

_SETTINGS = _fields(
    {
        "every_n": _POSITIVE,
        "hang_after_s": _or_null(_AMOUNT),
        "peak_tflops": _or_null(_real(1 / _LARGEST_NUMBER)),
    }
)
_ENVIRONMENT = _fields(
    {
        "framework": _TEXT,
        "ranks_per_replica": _POSITIVE,
        "host": _TEXT,
        "pid": _whole(1, (1 << 31) - 1),
        "device": _TEXT,
        "device_name": _or_null(_TEXT),
        "device_memory_bytes": _or_null(_COUNT),
        "cores": _POSITIVE,
        "host_cores": _or_null(_POSITIVE),
        "threads": _POSITIVE,
        "parallelism": _or_null(_TEXT),
        "parameters": _COUNT,
    }
)
_DURATIONS = _equally_long(
    "buckets",
    "counts",
    _fields(
        count=_POSITIVE,
        total_s=_AMOUNT,
        min_s=_NUMBER,
        max_s=_AMOUNT,
        buckets=_list(_whole(-2_000, 2_000)),
        counts=_list(_COUNT),
    ),
)
_PROBE = _fields(
    kind=_TEXT,
    pinned=_or_null(_FLAG),
    size_bytes=_COUNT,
    repeats=_COUNT,
    gb_per_s=_AMOUNT,
    min_gb_per_s=_AMOUNT,
    max_gb_per_s=_AMOUNT,
    bus_gb_per_s=_or_null(_AMOUNT),
    ranks=_list(_fields(gb_per_s=_AMOUNT)),
    slow_ranks=_list(_COUNT),
)
_BANDWIDTH = _fields(
    world_size=_POSITIVE,
    ranks=_list(_fields(host=_TEXT, device=_TEXT, device_name=_or_null(_TEXT)), min_length=1),
    probes=_list(_PROBE),
    skipped=_list(_fields({"pinned": _or_null(_FLAG)}, kind=_TEXT, reason=_TEXT)),
    notes=_list(_TEXT),
)
_KINDS = {
    "header": _fields(
        {"first_step": _COUNT, "started": _TEXT, "id": _TEXT},
        format=_POSITIVE,
        world_size=_whole(1, _MOST_RANKS),
        settings=_SETTINGS,
        environment=_ENVIRONMENT,
    ),
    "start": _fields(startup_s=_NUMBER),
    "joined": _fields(id=_TEXT),
    # The reader checks the columns as it packs them.
    "steps": _fields(
        clock=_CLOCK,
        first_step=_COUNT,
        n=_whole(1, _MOST_STEPS_IN_A_LINE),
        us=_OBJECT,
        facts=_OBJECT,
    ),
    "tail": _fields(clock=_CLOCK, us=_by_name(_whole(-_LARGEST_COUNT, _LARGEST_COUNT))),
    "timers": _fields(timers=_by_name(_by_name(_DURATIONS))),
    "counts": _equally_long(
        "steps",
        "values",
        _fields(name=_TEXT, steps=_list(_COUNT), values=_list(_NUMBER), in_validation=_NUMBER),
    ),
    "memory": _fields(steps=_list(_COUNT), bytes=_by_name(_list(_or_null(_COUNT)))),
    "stacks": _fields(rows=_list(cs.tuple_schema([_or_null(_COUNT), _TEXT, _TEXT, _AMOUNT]))),
    "stuck": _fields(
        {
            "where": _or_null(_TEXT),
            "collectives": _or_null(_COUNT),
            "out_of_data": _FLAG,
            "passes": _COUNT,
        },
        spell=_COUNT,
        step=_COUNT,
        phase=_TEXT,
        idle_s=_AMOUNT,
        step_s=_AMOUNT,
    ),
    "moved": _fields(spell=_COUNT),
    "collectives": _fields(inside=_OBJECT),
    "compile": _fields(step=_COUNT),
    "load": _fields(
        dict.fromkeys(("process_cpu_s", "idle_core_s", "queued_s"), _NUMBER),
        seconds=_AMOUNT,
        host_available_bytes=_COUNT,
    ),
    "loader": _fields({"num_workers": _COUNT, "where": _or_null(_TEXT)}),
    "bandwidth": cs.no_info_after_validator_function(_probes_fit_ranks, _BANDWIDTH),
    "note": _fields(message=_TEXT),
    "off": _fields(part=_TEXT, reason=_TEXT),
    "dropped": _fields(what=_TEXT, count=_COUNT),
    "end": _fields(
        {"error": _or_null(_TEXT), "next_step": _COUNT},
        status=cs.literal_schema(["finished", "failed"]),
    ),
}
_VALIDATORS = {kind: SchemaValidator(schema) for kind, schema in _KINDS.items()}
# The report copies fields of these that no schema names, and must stay valid JSON.
_COPIED = frozenset({"header", "loader", "bandwidth", "trace"})


def parse(text: bytes) -> dict[str, Any]:
    """The line's JSON object, or an empty one."""
    try:
        line = from_json(text)
    except ValueError:
        try:
            line = json.loads(text)  # Slower, but it takes the escapes of bytes that are not UTF-8.
        except (ValueError, RecursionError):
            return {}
    return line if isinstance(line, dict) else {}


def checked(line: dict[str, Any]) -> dict[str, Any] | None:
    """The line, or None if it lacks a field of its kind. Kinds that are not listed here pass."""
    kind = line.get("kind")
    if not isinstance(kind, str):
        return None
    if kind in _COPIED:
        line = _tamed(line, _DEEPEST)
    validator = _VALIDATORS.get(kind)
    try:
        return validator.validate_python(line) if validator else line
    except ValidationError:
        return None


def _tamed(value: Any, depth: int) -> Any:
    """With null in place of what is not finite, or is nested too deep."""
    if isinstance(value, dict):
        return {key: _tamed(item, depth - 1) for key, item in value.items()} if depth else None
    if isinstance(value, list):
        return [_tamed(item, depth - 1) for item in value] if depth else None
    return None if isinstance(value, float) and not math.isfinite(value) else value
