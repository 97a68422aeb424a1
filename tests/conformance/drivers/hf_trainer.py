import torch
from accelerate.state import AcceleratorState, GradientState
from transformers import Trainer, TrainerCallback, TrainingArguments

from accelerate_perfkit import PerfKitTrainerCallback

PLANTS = {"data", "h2d", "forward", "backward", "optimizer", "validation", "checkpoint"}
PLANTS |= {"logging", "callbacks", "other"}


def build(scenario, callbacks=(), **arguments):
    """A Trainer for the scenario, with nothing of perfkit's but what is in `callbacks`."""

    class PlantedTrainer(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            output = model(inputs["x"])
            loss = scenario.loss(output, inputs)
            return (loss, {"output": output}) if return_outputs else loss

        def _prepare_inputs(self, inputs):
            if self.model.training:
                scenario.at("h2d")
            return super()._prepare_inputs(inputs)

        def floating_point_ops(self, inputs):
            scenario.at("other")
            return 0

    class Planted(TrainerCallback):
        def on_epoch_begin(self, *args, **kwargs):
            if not hasattr(scenario, "started"):
                scenario.start_watch()

        def on_step_end(self, *args, **kwargs):
            scenario.at("callbacks")

        def on_log(self, *args, logs, **kwargs):
            if "loss" in logs:
                scenario.at("logging")
            if "train_loss" in logs:
                scenario.stop_watch()

    AcceleratorState._reset_state(True)
    GradientState._reset_state()
    loader = scenario.loader()
    args = {
        "output_dir": scenario.folder / "saved",
        "use_cpu": scenario.device == "cpu",
        "per_device_train_batch_size": loader.batch_size,
        "per_device_eval_batch_size": loader.batch_size,
        "gradient_accumulation_steps": scenario.accumulate,
        "num_train_epochs": scenario.epochs,
        "eval_strategy": "steps" if scenario.validate_every else "no",
        "eval_steps": scenario.validate_every,
        "save_strategy": "steps" if scenario.checkpoint_every else "no",
        "save_steps": scenario.checkpoint_every or 1,
        "logging_strategy": "steps" if scenario.logs else "no",
        "logging_steps": 1,
        "label_names": ["y"],
        "remove_unused_columns": False,
        "dataloader_pin_memory": False,
        # With the defaults, the host waits for the device in every step.
        "logging_nan_inf_filter": False,
        "accelerator_config": {"non_blocking": scenario.device != "cpu"},
        "disable_tqdm": True,
        "report_to": "none",
    }
    if scenario.iterable:
        args["max_steps"] = scenario.epochs * scenario.batches // scenario.accumulate
    if scenario.compiled:
        args["torch_compile_backend"] = "eager"
    net = scenario.model()
    return PlantedTrainer(
        net,
        TrainingArguments(**args | arguments),
        data_collator=torch.utils.data.default_collate,
        train_dataset=loader.dataset,
        eval_dataset=scenario.validation_loader().dataset,
        optimizers=(scenario.optimizer(net.parameters()), None),
        callbacks=[Planted(), *callbacks],
    )


def train(scenario):
    ours = [] if scenario.settings is None else [PerfKitTrainerCallback(**scenario.settings)]
    trainer = build(scenario, ours)
    trainer.train(resume_from_checkpoint=scenario.resume)
    return trainer.model.state_dict()
