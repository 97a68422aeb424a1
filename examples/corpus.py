"""The text that both fine-tuning examples learn: the manual behind Python's `help()`."""

from pydoc_data.topics import topics

import torch
from torch.utils.data import DataLoader

BATCH_SIZE = 2
SEQUENCE_TOKENS = 64
VALIDATION_SAMPLES = 8


def loaders(tokenizer):
    """The training loader and the validation loader, both of token ids."""
    text = "\n".join(topics.values())
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    samples = tokens.unfold(0, SEQUENCE_TOKENS, SEQUENCE_TOKENS)
    return (
        DataLoader(samples[VALIDATION_SAMPLES:], BATCH_SIZE, shuffle=True),
        DataLoader(samples[:VALIDATION_SAMPLES], BATCH_SIZE),
    )
