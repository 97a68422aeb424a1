"""Waits for torch and Accelerate to be imported, and patches them then.

`perfkit.pth` calls `install` as Python starts, in an `accelerate` command or with PERFKIT set.
Every process of such a job pays for this module, so it imports nothing, and starts no thread,
until torch is loaded.
"""

from __future__ import annotations

import _thread
import _weakref
import os
import sys
import time

TYPE_CHECKING = False  # Importing `typing` for it would take longer than all the rest.
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

# Enough for the imports of any script, and a bound for a process that never imports torch.
_MOST_MARKS = 20_000


class _ImportMarks:
    """When each import before torch's began and ended, as `perfkit.startup.early` reads them.

    An import holds a lock of its own, which is freed as it ends. So no loader needs wrapping.
    """

    def __init__(self) -> None:
        self.began_s = time.monotonic()
        self.marks: list[tuple[float, str, tuple[str, int] | None]] = []
        self.is_on = True
        self._thread = _thread.get_ident()
        self._locks: dict[str, object] = {}

    def begin(self, name: str) -> None:
        if _thread.get_ident() != self._thread or len(self.marks) >= _MOST_MARKS:
            return
        locks = getattr(sys.modules.get("_frozen_importlib"), "_module_locks", {})
        lock = locks[name]() if name in locks and name not in self._locks else None
        frame: Any = sys._getframe(2)
        while frame and frame.f_code.co_filename.startswith("<frozen importlib"):
            frame = frame.f_back
        if lock is not None and frame:
            self._locks[name] = _weakref.ref(lock, lambda _: self._end(name))
            self.marks.append((time.monotonic(), name, (frame.f_code.co_filename, frame.f_lineno)))

    def _end(self, name: str) -> None:
        del self._locks[name]
        self.marks.append((time.monotonic(), name, None))


_imports = _ImportMarks()


def _tell_perfkit(function: str, *args: Any) -> None:
    """No fault of perfkit's may stop `import torch`."""
    if not os.environ.get("PERFKIT"):
        return
    try:
        from perfkit.plain import process

        getattr(process, function)(*args)
    except Exception as error:
        if os.environ.get("PERFKIT_STRICT") == "1":
            raise
        print(f"perfkit: cannot watch start-up or a plain loop ({error!r})", file=sys.stderr)


def _attach_to_each_accelerator(module: ModuleType) -> None:
    from functools import wraps

    stock_init = module.Accelerator.__init__

    @wraps(stock_init)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        from perfkit import settings

        stock_init(self, *args, **kwargs)
        if settings.requested_by_environment() and settings.resolve().enabled:
            from accelerate_perfkit._attach import attach_to_new

            attach_to_new(self)

    module.Accelerator.__init__ = init


def _accept_the_config_key(module: ModuleType) -> None:
    from accelerate_perfkit._config_key import accept_key

    accept_key(module)


_PATCHES: dict[str, Callable[[ModuleType], None]] = {
    "torch": lambda _: _tell_perfkit("after_torch"),
    "accelerate.accelerator": _attach_to_each_accelerator,
    "accelerate.commands.config.config_args": _accept_the_config_key,
}


class _PatchingLoader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, loader: Any, patch: Callable[[ModuleType], None]) -> None:
        self._loader = loader
        self._patch = patch

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        if module.__name__ == "torch" and _imports.is_on:
            _imports.is_on = False
            _tell_perfkit("before_torch", _imports.marks, _imports.began_s)
        self._loader.exec_module(module)
        try:
            self._patch(module)
        except AttributeError as error:
            import warnings

            from perfkit import PerfKitWarning

            warnings.warn(
                f"perfkit cannot hook into this version of Accelerate ({error}); "
                "call accelerate_perfkit.attach(accelerator) in the script instead",
                PerfKitWarning,
                stacklevel=1,
            )


class _Finder:
    """Leaves the finding to the other finders, and swaps the loader of a module to patch."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if _imports.is_on:
            _imports.begin(name)
        if name not in _PATCHES:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                spec.loader = _PatchingLoader(spec.loader, _PATCHES[name])  # type: ignore[assignment]
                return spec
        return None


def install() -> None:
    # In a virtual environment, Python may run each .pth file twice.
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
