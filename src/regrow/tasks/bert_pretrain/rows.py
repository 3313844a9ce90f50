"""Laying a micro-batch's sequences out in rows, each in its own or packed."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from regrow.tasks.bert_pretrain.examples import Example


class Targets(NamedTuple):
    """In the order of the sequences, however they are laid out."""

    tokens: Tensor
    """The true token at each masked position."""
    unrelated: Tensor
    """Each sequence's next-sentence label."""


def lay_out(examples: Sequence[Example], pad: int, *, pack: bool) -> tuple[dict[str, Tensor], Targets]:
    """BERT's keywords, and for the head where the `masked` positions and each sequence's `start` are in the flat rows.

    The rows are as long as the longest sequence. A packed sequence sees only itself and counts its positions from 0.
    """
    sizes = [len(example.tokens) for example in examples]
    width = max(sizes)
    starts = first_fit(sizes, width) if pack else [row * width for row in range(len(sizes))]
    rows = max(starts) // width + 1

    laid = np.zeros((4, rows * width), np.int64)
    tokens, segments, positions, owners = laid
    tokens.fill(pad)
    for owner, (example, start, size) in enumerate(zip(examples, starts, sizes, strict=True), 1):
        place = slice(start, start + size)
        tokens[place], positions[place], owners[place] = example.tokens, np.arange(size), owner
        segments[place][example.second :] = 1

    input_ids, token_type_ids, position_ids, owner_ids = torch.from_numpy(laid).unflatten(1, (rows, width))
    inputs = {"input_ids": input_ids, "token_type_ids": token_type_ids}
    if rows < len(examples):
        # Padding sees padding, since a query that sees nothing gives NaN on some kernels.
        inputs |= {
            "position_ids": position_ids,
            "attention_mask": owner_ids[:, None, :, None] == owner_ids[:, None, None],
        }
    elif min(sizes) < width:
        inputs["attention_mask"] = owner_ids > 0

    masked = np.concatenate([start + example.positions for example, start in zip(examples, starts, strict=True)])
    labels = np.concatenate([example.labels for example in examples])
    targets = Targets(torch.from_numpy(labels), torch.tensor([example.unrelated for example in examples]))
    return inputs | {"masked": torch.from_numpy(masked), "starts": torch.tensor(starts)}, targets


def first_fit(sizes: Sequence[int], width: int) -> list[int]:
    """Where each sequence starts in the flat rows. From the longest down, each goes in the first row with room."""
    starts, filled = [0] * len(sizes), np.zeros(len(sizes), np.int64)
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        row = int(np.argmax(filled + sizes[index] <= width))
        starts[index] = row * width + int(filled[row])
        filled[row] += sizes[index]
    return starts
