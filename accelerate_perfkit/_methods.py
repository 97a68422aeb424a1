"""An Accelerator's methods, as phases: the same whether a script or a Trainer calls them."""

from __future__ import annotations

from accelerate import Accelerator, data_loader

from perfkit.phases import COLLECTIVES, CONTROL, DISPATCH
from perfkit.session import Session

_METHODS = {
    "optimizer": ("clip_grad_norm_", "clip_grad_value_", "unscale_gradients"),
    "checkpoint": ("save_state", "load_state", "save_model", "save", "get_state_dict"),
    "logging": ("log",),
}
_COLLECTIVES = (
    "gather",
    "gather_for_metrics",
    "reduce",
    "pad_across_processes",
    "wait_for_everyone",
)
# What a loader's `next` does besides fetching, by its name in `accelerate.data_loader`.
_LOADER_COLLECTIVES = {
    "broadcast": DISPATCH,
    "broadcast_object_list": DISPATCH,
    "synchronize_rng_states": CONTROL,
}


def warn_of_changed_names(session: Session) -> None:
    session.note(
        "This release of Accelerate has changed names that perfkit relies on, so phases are "
        "coarser: some of their time may be in `other`, or in the phase around them.",
        warning=True,
    )


def book_accelerator(session: Session, accelerator: Accelerator) -> None:
    wrap, booking = session.patches.wrap, session.recorder.booking
    for slot, names in _METHODS.items():
        for name in names:
            wrap(accelerator, name, booking(slot))
    for tracker in accelerator.trackers:
        wrap(tracker, "log", booking(f"logging/{type(tracker).__name__}"))
    if not wrap(data_loader, "send_to_device", booking("h2d")):
        warn_of_changed_names(session)
    if session.world_size > 1:
        for name in _COLLECTIVES:
            wrap(accelerator, name, booking(COLLECTIVES))
        for name, slot in _LOADER_COLLECTIVES.items():
            wrap(data_loader, name, booking(slot))
