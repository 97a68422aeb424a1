import contextlib

import torch
import torch.distributed as dist

import perfkit

PLANTS = {"data", "forward", "backward", "optimizer", "validation", "checkpoint"}
PLANTS |= {"logging", "other"}


def train(scenario):
    net, loader = scenario.model().to(scenario.device), scenario.loader()
    model = torch.compile(net, backend="eager") if scenario.compiled else net
    if scenario.world_size > 1:
        if not dist.is_initialized():
            dist.init_process_group("gloo" if scenario.device == "cpu" else "hccl")
        model = torch.nn.parallel.DistributedDataParallel(model)
        sampler = torch.utils.data.DistributedSampler(loader.dataset)
        loader = torch.utils.data.DataLoader(loader.dataset, loader.batch_size, sampler=sampler)
    optimizer, saved = scenario.optimizer(net.parameters()), scenario.folder / "saved"
    scenario.folder.mkdir(parents=True, exist_ok=True)
    if scenario.resume:
        weights, state = torch.load(saved)
        net.load_state_dict(weights)
        optimizer.load_state_dict(state)
    validation_loader = scenario.validation_loader()

    def to_device(batch):
        return {name: value.to(scenario.device, non_blocking=True) for name, value in batch.items()}

    with perfkit.attach(model, optimizer, loader, **scenario.settings or {"enabled": False}):
        steps = 0
        scenario.start_watch()
        for _ in range(int(scenario.resume), scenario.epochs):
            for number, batch in enumerate(map(to_device, loader), 1):
                scenario.at("other")
                accumulating = number % scenario.accumulate != 0
                skips_sync = accumulating and scenario.world_size > 1
                with model.no_sync() if skips_sync else contextlib.nullcontext():
                    loss = scenario.loss(model(batch["x"]), batch)
                    loss.backward()
                if accumulating:
                    continue
                optimizer.step()
                optimizer.zero_grad()
                steps += 1
                if scenario.logs:
                    with perfkit.phase("logging"):
                        scenario.at("logging")
                if scenario.checkpoint_every and steps % scenario.checkpoint_every == 0:
                    with perfkit.phase("checkpoint"):
                        torch.save((net.state_dict(), optimizer.state_dict()), saved)
                if scenario.validate_every and steps % scenario.validate_every == 0:
                    model.eval()
                    for batch in map(to_device, validation_loader):
                        with torch.no_grad():
                            model(batch["x"])
                    model.train()
        scenario.stop_watch()
    return {name: value.cpu() for name, value in net.state_dict().items()}
