"""Telling from an error that memory has run out, and how much was asked for."""

from __future__ import annotations

import errno
import re
from collections.abc import Iterator

_SIZE = r"(\d+(?:\.\d*)?) ?(bytes|[KMGTPE]i?B)"
_ON_HOST = re.compile(r"DefaultCPUAllocator: |Unable to allocate \d|std::bad_alloc|MemoryError")
_ON_DEVICE = re.compile(r"(CUDA|HIP|NPU|XPU|MPS)( backend| error:)? out of memory|_ALLOC_FAILED")
_ASKED = re.compile(rf"(?:[Tt]ried|Unable) to allocate {_SIZE}")
# CUDA's allocator and torch_npu's say how things stood at that moment.
_ALLOCATED = re.compile(rf"{_SIZE} (?:is allocated by PyTorch|already allocated)")
_UNUSED = re.compile(rf"{_SIZE} is reserved by PyTorch but unallocated")
_RESERVED = re.compile(rf"{_SIZE} reserved in total")
_FREE = re.compile(rf"{_SIZE} (?:is )?free")
_LONGEST_CHAIN = 20


def is_out_of_memory(error: BaseException) -> bool:
    return place_of(error) is not None


def place_of(error: BaseException) -> str | None:
    """Gives "host" or "device". None for any other error."""
    if isinstance(error, MemoryError):
        return "host"
    if isinstance(error, OSError):
        return "host" if error.errno == errno.ENOMEM else None
    if not isinstance(error, RuntimeError):
        return None
    if _ON_HOST.search(text := str(error)):
        return "host"
    is_torchs = any(cls.__name__ == "OutOfMemoryError" for cls in type(error).__mro__)
    return "device" if is_torchs or _ON_DEVICE.search(text) else None


def first_in_chain(error: BaseException) -> BaseException | None:
    """The lack of memory that led to `error`, which may be a launcher's exit."""
    return next(filter(is_out_of_memory, reversed(list(_chain(error)))), None)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(_LONGEST_CHAIN):
        if error is None or isinstance(error, KeyboardInterrupt):
            return
        yield error
        error = error.__cause__ or error.__context__


def sizes_in(error: BaseException) -> dict[str, int]:
    """Those of "asked", "allocated", "unused" and "free" that its message gives, in bytes."""
    patterns = {"asked": _ASKED, "allocated": _ALLOCATED, "unused": _UNUSED, "free": _FREE}
    found = {name: pattern.search(str(error)) for name, pattern in patterns.items()}
    sizes = {name: _bytes(match[1], match[2]) for name, match in found.items() if match}
    if "allocated" in sizes and (match := _RESERVED.search(str(error))):
        sizes["unused"] = max(_bytes(match[1], match[2]) - sizes["allocated"], 0)
    return sizes


def _bytes(number: str, unit: str) -> int:
    """torch writes "GB" for 2**30 too."""
    return int(float(number) * 1024 ** "bKMGTPE".index(unit[0]))
