"""The `modules` setting: event timers around the forward of chosen submodules."""

from __future__ import annotations

import itertools
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from perfkit.recording.part import Host, Part

# Children that a wrapper puts between a module and the names that its author gave.
_WRAPPED = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_PARALLEL_WRAPPERS = ("DistributedDataParallel", "DataParallel", "DeepSpeedEngine")
# Enough to show the pattern of a model's names in one line.
_NAMES_IN_A_NOTE = 5


@dataclass
class _Match:
    name: str
    module: nn.Module
    #: The matched modules that hold this one, nearest first.
    inside: tuple[str, ...]
    compiled: bool


class ModuleTimers(Part):
    """Gives each matched module a timer of its name, and writes their sizes in calling order."""

    name = "module timers"

    def __init__(self, host: Host) -> None:
        self._host = host
        self._models: list[nn.Module] = []
        self._hooked: list[_Match] = []
        self._handles: list[RemovableHandle] = []
        self._called: dict[str, _Match] = {}
        self._written = 0
        self._open: dict[tuple[int, str], list[AbstractContextManager[Any]]] = defaultdict(list)

    def prepare(self) -> None:
        self._models = list(self._host.models)
        search = _Search(self._host.settings.modules)
        for index, model in enumerate(self._models):
            search.walk(model, prefix=f"model{index}." if index else "")
        for pattern in search.unmatched:
            self._host.note(
                f"The modules pattern '{pattern}' matches nothing. "
                f"Submodules are named like {_some(search.names) or '(there are none)'}.",
                warning=True,
            )
        if compiled := [match.name for match in search.matches if match.compiled]:
            self._host.note(
                f"Compiled modules are not timed, since hooks would break their graphs: "
                f"{_some(compiled)}."
            )
        self._hooked = [match for match in search.matches if not match.compiled]
        enter = self._host.guarded(self.name, self._enter)
        leave = self._host.guarded(self.name, self._leave)
        for match in self._hooked:
            self._handles += [
                match.module.register_forward_pre_hook(_Hook(enter, match)),
                match.module.register_forward_hook(_Hook(leave, match), always_call=True),
            ]

    def between_steps(self, step: int) -> int:
        self._write_if_grown()
        return step + 1

    def end(self) -> None:
        self._write_if_grown()
        if silent := [match.name for match in self._hooked if match.name not in self._called]:
            self._host.note(
                f"Matched modules that training never called, or only from compiled code, "
                f"have no times: {_some(silent)}."
            )

    def release(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def _enter(self, match: _Match) -> None:
        timer: AbstractContextManager[Any] = nullcontext()
        if self._is_training_forward():
            self._called.setdefault(match.name, match)
            timer = self._host.timer(match.name)
        timer.__enter__()
        self._open[threading.get_ident(), match.name].append(timer)

    def _leave(self, match: _Match) -> None:
        # Empty when a hook that comes before ours has raised.
        if timers := self._open[threading.get_ident(), match.name]:
            timers.pop().__exit__(None, None, None)

    def _is_training_forward(self) -> bool:
        recomputing = torch._C._current_graph_task_id() != -1  # A forward inside backward.
        if recomputing or self._host.in_validation:
            return False
        # Gradients are also off for a frozen part, and in a reentrant checkpoint's first pass.
        return torch.is_grad_enabled() or any(model.training for model in self._models)

    def _write_if_grown(self) -> None:
        if len(self._called) == self._written:
            return
        called = list(self._called.values())
        self._written = len(called)
        uses = _uses(self._models)
        rows = []
        for match in called:
            own = _uses([match.module])
            rows.append(
                {
                    "name": match.name,
                    "inside": next((name for name in match.inside if name in self._called), None),
                    "parameter_bytes": _size_bytes(own),
                    "shared_bytes": _size_bytes(p for p in own if own[p] < uses[p]),
                }
            )
        buffers = {buffer for model in self._models for buffer in model.buffers()}
        self._host.write("modules", modules=rows, model_bytes=_size_bytes([*uses, *buffers]))


class _Hook:
    """A forward hook that copies and pickles of the model do not inherit."""

    def __init__(self, action: Callable[[_Match], object], match: _Match) -> None:
        self._action, self._match = action, match

    def __call__(self, *_: object) -> None:
        if not torch.compiler.is_compiling():
            self._action(self._match)

    def __reduce__(self) -> tuple[Any, ...]:
        # A function that takes any arguments and does nothing, and that loads without perfkit.
        return getattr, (nullcontext, "__exit__")


class _Search:
    """Finds each pattern's outermost matches, so that `blocks.*` is not all that is in them."""

    def __init__(self, patterns: tuple[str, ...]) -> None:
        self._patterns = patterns
        self._seen: set[nn.Module] = set()
        self.unmatched = list(patterns)
        self.names: list[str] = []
        self.matches: list[_Match] = []

    def walk(self, model: nn.Module, prefix: str) -> None:
        model, compiled = _unwrap(model)
        for name, child in model.named_children():
            self._visit(child, prefix + name, self._patterns, (), compiled)

    def _visit(
        self,
        module: nn.Module,
        name: str,
        patterns: tuple[str, ...],
        inside: tuple[str, ...],
        compiled: bool,
        in_matched_list: bool = False,
    ) -> None:
        module, compiled_here = _unwrap(module)
        compiled |= compiled_here
        self.names.append(name)
        hits = [pattern for pattern in patterns if fnmatchcase(name, pattern)]
        self.unmatched = [pattern for pattern in self.unmatched if pattern not in hits]
        matched = bool(hits) or in_matched_list
        is_list = isinstance(module, nn.ModuleList | nn.ModuleDict) and not _has_forward(module)
        if matched and not is_list:
            if module not in self._seen:
                self._seen.add(module)
                self.matches.append(_Match(name, module, inside, compiled))
            inside = (name, *inside)
        rest = tuple(pattern for pattern in patterns if pattern not in hits)
        for key, child in module.named_children():
            self._visit(child, f"{name}.{key}", rest, inside, compiled, matched and is_list)


def _unwrap(module: nn.Module) -> tuple[nn.Module, bool]:
    """The user's own module, and whether it runs compiled."""
    compiled = (
        isinstance(module, torch.jit.ScriptModule)
        or getattr(module, "_compiled_call_impl", None) is not None
        or hasattr(getattr(module, "forward", None), "_torchdynamo_orig_callable")
    )
    wrapped = ("module",) if type(module).__name__ in _PARALLEL_WRAPPERS else _WRAPPED
    for key, child in module.named_children():
        if key in wrapped:
            inner, inner_compiled = _unwrap(child)
            return inner, compiled or inner_compiled or key == "_orig_mod"
    return module, compiled


def _has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _uses(modules: Iterable[nn.Module]) -> Counter[torch.Tensor]:
    """How many names each parameter has. A tied weight has several."""
    named: Iterator[tuple[str, torch.Tensor]] = itertools.chain.from_iterable(
        module.named_parameters(remove_duplicate=False) for module in modules
    )
    return Counter(parameter for _, parameter in named)


def _size_bytes(tensors: Iterable[torch.Tensor]) -> int:
    made = (tensor for tensor in tensors if not nn.parameter.is_lazy(tensor))
    return sum(tensor.numel() * tensor.element_size() for tensor in made)


def _some(names: list[str]) -> str:
    more = len(names) - _NAMES_IN_A_NOTE
    return ", ".join(names[:_NAMES_IN_A_NOTE]) + (f" and {more} more" if more > 0 else "")
