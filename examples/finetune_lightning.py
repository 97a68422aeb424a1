"""Fine-tune distilgpt2 with Lightning, and see where the time goes."""

import argparse
import tempfile
from pathlib import Path

import lightning as L
import torch
from corpus import loaders
from lightning.pytorch.callbacks import ModelCheckpoint
from transformers import AutoModelForCausalLM, AutoTokenizer

import perfkit
from lightning_perfkit import PerfKitCallback

MODEL = "distilbert/distilgpt2"


class FineTuner(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(MODEL).train()

    def training_step(self, tokens):
        perfkit.count("tokens", tokens.numel())
        loss = self.model(tokens, labels=tokens).loss
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, tokens):
        self.log("val_loss", self.model(tokens, labels=tokens).loss, prog_bar=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=5e-5, fused=True)


def main(steps, output):
    L.seed_everything(0)
    trainer = L.Trainer(
        max_steps=steps,
        val_check_interval=steps,
        check_val_every_n_epoch=None,
        logger=False,
        callbacks=[ModelCheckpoint(output, save_weights_only=True), PerfKitCallback()],
    )
    trainer.fit(FineTuner(), *loaders(AutoTokenizer.from_pretrained(MODEL)))
    trainer.print(f"Validation loss: {trainer.callback_metrics['val_loss']:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20, help="optimizer updates")
    parser.add_argument("--output", type=Path, help="keep the checkpoint (330 MB) in this folder")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    with tempfile.TemporaryDirectory() as scratch:
        main(args.steps, args.output or scratch)
