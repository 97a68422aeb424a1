"""A small causal transformer."""

from __future__ import annotations

import torch
from torch import nn

from perfkit.demo.dataset import CONTEXT_TOKENS, VOCABULARY_SIZE

_WIDTH = 128
_HEADS = 4
_LAYERS = 2


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY_SIZE, _WIDTH)
        self.positions = nn.Parameter(torch.zeros(CONTEXT_TOKENS, _WIDTH))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                _WIDTH, _HEADS, 4 * _WIDTH, dropout=0.0, batch_first=True, norm_first=True
            )
            for _ in range(_LAYERS)
        )
        self.head = nn.Sequential(nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, VOCABULARY_SIZE))
        self.mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT_TOKENS)

    def forward(self, batch: torch.Tensor) -> torch.Tensor:
        """The loss of predicting each token from those before it."""
        hidden = self.tokens(batch[:, :-1]) + self.positions
        for layer in self.layers:
            hidden = layer(hidden, self.mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), batch[:, 1:].flatten())
