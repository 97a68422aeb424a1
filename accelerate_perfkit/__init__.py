"""perfkit for Hugging Face Accelerate: `accelerate_perfkit.attach(accelerator)`."""

# The start-up hook imports this package in processes that may never use it, so it imports nothing.
TYPE_CHECKING = False

__all__ = ["PerfKitTrainerCallback", "attach"]

if TYPE_CHECKING:
    from accelerate_perfkit._attach import attach
    from accelerate_perfkit._trainer import PerfKitTrainerCallback
else:
    _HOMES = {"attach": "_attach", "PerfKitTrainerCallback": "_trainer"}

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from importlib import import_module

        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
