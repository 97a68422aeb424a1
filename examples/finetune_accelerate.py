"""Fine-tune distilgpt2 with Accelerate, and see where the time goes."""

import argparse
import tempfile
from itertools import chain, islice, repeat
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from corpus import loaders
from transformers import AutoModelForCausalLM, AutoTokenizer

import accelerate_perfkit
import perfkit

MODEL = "distilbert/distilgpt2"


def main(steps, output):
    set_seed(0)
    accelerator = Accelerator()
    accelerate_perfkit.attach(accelerator)

    model = AutoModelForCausalLM.from_pretrained(MODEL)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    model, optimizer, training, validation = accelerator.prepare(
        model, optimizer, *loaders(AutoTokenizer.from_pretrained(MODEL))
    )

    model.train()
    epochs = chain.from_iterable(repeat(training))
    for step, tokens in enumerate(islice(epochs, steps), 1):
        perfkit.count("tokens", tokens.numel())
        loss = model(tokens, labels=tokens).loss
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        if step % 5 == 0:
            accelerator.print(f"Step {step} of {steps}, loss {loss.item():.3f}")

    model.eval()
    with torch.no_grad():
        losses = torch.stack([model(tokens, labels=tokens).loss for tokens in validation])
    accelerator.print(f"Validation loss: {accelerator.gather(losses).mean():.3f}")

    accelerator.save_model(model, output)
    accelerator.end_training()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20, help="optimizer updates")
    parser.add_argument("--output", type=Path, help="keep the checkpoint (330 MB) in this folder")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    with tempfile.TemporaryDirectory() as scratch:
        main(args.steps, args.output or scratch)
