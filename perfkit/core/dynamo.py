"""Keeping out of torch.compile's way. Every private name of Dynamo's that we use is here."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, cast

#: `nn.Module` calls this in place of `_call_impl`, unless it is None.
MODULE_CALL = "_compiled_call_impl"


def is_tracing() -> bool:
    """Whether Dynamo is tracing the caller. Imports nothing, and Dynamo can trace it."""
    return "torch" in sys.modules and bool(sys.modules["torch"].compiler.is_dynamo_compiling())


def is_making_a_graph() -> bool:
    """Under `torch.export`, `torch.jit.trace`, `torch.fx` or `make_fx`, as well as Dynamo."""
    if (torch := sys.modules.get("torch")) is None:
        return False
    return bool(
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or torch.fx._symbolic_trace._is_fx_tracing_flag
    )


def never_compile(*functions: Callable[..., Any], nor_callees: bool) -> None:
    """Have Dynamo run these as they are when eager code calls them, at no cost per call.

    `torch.compiler.disable` would do too, but it costs microseconds and breaks the graph of a
    caller that is being traced.
    """
    frames = sys.modules["torch"]._C._dynamo.eval_frame
    if not hasattr(frames, "set_code_exec_strategy"):
        return  # Dynamo then still skips most frames that hold no tensor.
    action = frames._FrameAction
    strategy = frames._FrameExecStrategy(
        action.SKIP, action.SKIP if nor_callees else action.DEFAULT
    )
    for function in functions:
        frames.set_code_exec_strategy(function.__code__, strategy)


def watch_compiles(on_start: Callable[..., Any], on_end: Callable[..., Any]) -> list[Any]:
    """Register the two if Dynamo is loaded. Gives a list that is empty while they are not."""
    handler = _callback_handler()
    if handler is None:
        return []
    if on_start not in handler.start_callbacks:
        handler.register_start_callback(on_start)
        handler.register_end_callback(on_end)
    return cast(list[Any], handler.start_callbacks)


def unwatch_compiles(on_start: Callable[..., Any], on_end: Callable[..., Any]) -> None:
    handler = _callback_handler()
    if handler is not None and on_start in handler.start_callbacks:
        handler.remove_start_callback(on_start)
        handler.remove_end_callback(on_end)


def count_compile_calls() -> int:
    """It rises with each call of `torch.compile`, before anything has been compiled."""
    return len(getattr(sys.modules.get("torch._dynamo.eval_frame"), "cached_backends", ()))


def _callback_handler() -> Any:
    return getattr(sys.modules.get("torch._dynamo.callback"), "callback_handler", None)
