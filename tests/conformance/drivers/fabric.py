from importlib import import_module

import torch

import lightning_perfkit

PLANTS = {"data", "h2d", "forward", "backward", "optimizer", "validation", "checkpoint"}
PLANTS |= {"logging", "callbacks", "other"}


class Marker:
    """Fabric copies a batch by calling `to` on each of its parts."""

    def __init__(self, scenario):
        self.scenario = scenario

    def to(self, *args, **kwargs):
        self.scenario.at("h2d")
        return self


def train(scenario, namespace="lightning.fabric"):
    lf = import_module(namespace)

    class Planted:
        def on_train_batch_end(self):
            scenario.at("callbacks")

    class SlowLogger(lf.loggers.Logger):
        name, version = "slow", 0

        def log_hyperparams(self, *args, **kwargs):
            pass

        def log_metrics(self, metrics, step=None):
            if "loss" in metrics:
                scenario.at("logging")

    fabric = lf.Fabric(
        accelerator=scenario.device,
        devices=scenario.world_size,
        strategy="ddp" if scenario.world_size > 1 else "auto",
        callbacks=[Planted()],
        loggers=[SlowLogger()] if scenario.logs else [],
    )
    attachment = lightning_perfkit.attach(fabric, **scenario.settings or {"enabled": False})
    fabric.launch()
    net, loader = scenario.model(), scenario.loader()
    if "h2d" in scenario.plants:
        collate = loader.collate_fn
        loader.collate_fn = lambda samples: {**collate(samples), "marker": Marker(scenario)}
    model = torch.compile(net, backend="eager") if scenario.compiled else net
    model, optimizer = fabric.setup(model, scenario.optimizer(net.parameters()))
    loader, validation_loader = fabric.setup_dataloaders(loader, scenario.validation_loader())
    saved, state = scenario.folder / "saved", {"model": model, "optimizer": optimizer}
    if scenario.resume:
        fabric.load(saved, state)

    with attachment:
        steps = 0
        scenario.start_watch()
        for _ in range(int(scenario.resume), scenario.epochs):
            for number, batch in enumerate(loader, 1):
                scenario.at("other")
                accumulating = number % scenario.accumulate != 0
                with fabric.no_backward_sync(model, enabled=accumulating):
                    loss = scenario.loss(model(batch["x"]), batch)
                    fabric.backward(loss)
                if accumulating:
                    continue
                optimizer.step()
                optimizer.zero_grad()
                steps += 1
                fabric.call("on_train_batch_end")
                if scenario.logs:
                    fabric.log("loss", loss, step=steps)
                if scenario.checkpoint_every and steps % scenario.checkpoint_every == 0:
                    fabric.save(saved, state)
                if scenario.validate_every and steps % scenario.validate_every == 0:
                    model.eval()
                    for batch in validation_loader:
                        with torch.no_grad():
                            model(batch["x"])
                    model.train()
        scenario.stop_watch()
    return net.state_dict()
