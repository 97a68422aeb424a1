from importlib import import_module

import torch

from lightning_perfkit import PerfKitCallback, npu

PLANTS = {"data", "h2d", "forward", "backward", "optimizer", "validation", "checkpoint"}
PLANTS |= {"logging", "callbacks", "other"}


def train(scenario, namespace="lightning.pytorch", manual=False, **trainer_args):
    pl = import_module(namespace)

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = scenario.model()
            self.automatic_optimization = not manual

        def training_step(self, batch, index):
            loss = scenario.loss(self.net(batch["x"]), batch)
            if scenario.logs:
                self.log("loss", loss)
            if manual:
                self.manual_backward(loss)
                if (index + 1) % scenario.accumulate == 0:
                    self.optimizers().step()
                    self.optimizers().zero_grad()
            return loss

        def validation_step(self, batch, index):
            self.net(batch["x"])

        def on_after_batch_transfer(self, batch, index):
            if self.training:
                scenario.at("h2d")
            return batch

        def configure_optimizers(self):
            return scenario.optimizer(self.parameters())

    class Planted(pl.Callback):
        def on_train_start(self, trainer, module):
            scenario.start_watch()
            # Lightning calls this between its hooks, and reports it to no profiler.
            trainer.strategy.precision_plugin.convert_input = between_hooks

        def on_train_batch_end(self, *args):
            scenario.at("callbacks")

    class Stopwatch(pl.Callback):
        def on_train_end(self, trainer, module):
            scenario.stop_watch()

    def between_hooks(batch):
        if module.training:
            scenario.at("other")
        return batch

    class SlowLogger(pl.loggers.Logger):
        name, version = "slow", 0

        def log_hyperparams(self, *args, **kwargs):
            pass

        def log_metrics(self, metrics, step=None):
            if "loss" in metrics and self is trainer.logger:
                scenario.at("logging")

    ours = [] if scenario.settings is None else [PerfKitCallback(**scenario.settings)]
    callbacks = [Stopwatch(), *ours, Planted()]
    saved = scenario.folder / "saved"
    if scenario.checkpoint_every:
        callbacks.append(
            pl.callbacks.ModelCheckpoint(
                saved, "last", every_n_train_steps=scenario.checkpoint_every
            )
        )
    if scenario.device == "npu":
        trainer_args |= npu.trainer_args(scenario.world_size, namespace=namespace)
    else:
        strategy = "ddp" if scenario.world_size > 1 else "auto"
        placing = {"accelerator": scenario.device, "devices": scenario.world_size}
        trainer_args = {**placing, "strategy": strategy, **trainer_args}
    if scenario.validate_every:
        trainer_args["val_check_interval"] = scenario.validate_every * scenario.accumulate
    trainer = pl.Trainer(
        callbacks=callbacks,
        logger=scenario.logs and SlowLogger(),
        log_every_n_steps=1,
        max_epochs=scenario.epochs,
        accumulate_grad_batches=1 if manual else scenario.accumulate,
        limit_val_batches=None if scenario.validate_every else 0,
        enable_checkpointing=bool(scenario.checkpoint_every),
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
        **trainer_args,
    )
    module = Module()
    trainer.fit(
        torch.compile(module, backend="eager") if scenario.compiled else module,
        scenario.loader(),
        scenario.validation_loader(),
        ckpt_path=saved / "last.ckpt" if scenario.resume else None,
    )
    return module.net.state_dict()
