"""Lightning on Ascend NPU: `Trainer(**trainer_args(devices=8, precision="bf16-mixed"))`."""

from lightning_perfkit.npu._trainer_args import trainer_args

__all__ = ["trainer_args"]
