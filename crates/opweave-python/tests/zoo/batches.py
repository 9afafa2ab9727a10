"""The batches that a model is trained on, as the keyword arguments of its `forward`."""

from __future__ import annotations

from typing import Any

import torch
from shrink import CLASSES, IMAGE_SIZE, WORDS

Batch = dict[str, Any]

MICROBATCHES = 4
IGNORED = -100

_LENGTH = 16
# The tokens in each row. The last does not divide into equal microbatches.
_PLAIN = [_LENGTH] * 8
_PADDED = [16, 13, 9, 5, 3, 2, 16, 7]
_UNEVEN = [4, 16, 2, 11, 16, 15, 3, 2, 8, 6]


def batches(kind: str, config: Any, ignore_labels: bool = True) -> dict[str, Batch]:
    """One batch for each step, by name. Every process gets the same."""
    torch.manual_seed(1)
    lengths = {"plain": _PLAIN, "plain again": _PLAIN, "padded": _PADDED, "uneven": _UNEVEN}
    if kind == "image":
        steps = {name: _images(config, len(rows)) for name, rows in lengths.items()}
    else:
        steps = {name: _text(kind, config, rows) for name, rows in lengths.items()}
    if ignore_labels:
        # The whole second microbatch.
        steps["padded"]["labels"][2:4] = IGNORED
        steps["uneven"]["labels"][0] = IGNORED
    if hasattr(config.get_text_config(), "output_router_logits"):
        steps["router"] = _text(kind, config, _UNEVEN) | {"output_router_logits": True}
    return steps


def cut(batch: Batch) -> list[Batch]:
    """The microbatches, of which the first have one row more if need be."""
    return [
        {
            name: value.tensor_split(MICROBATCHES)[part] if torch.is_tensor(value) else value
            for name, value in batch.items()
        }
        for part in range(MICROBATCHES)
    ]


def _images(config: Any, rows: int) -> Batch:
    labels = torch.randint(CLASSES, (rows,))
    if config.model_type == "imagegpt":
        return {"input_ids": _words(rows, _LENGTH), "labels": labels}
    size = getattr(config, "image_size", IMAGE_SIZE)
    height, width = (size, size) if isinstance(size, int) else size
    return {"pixel_values": torch.randn(rows, 3, height, width), "labels": labels}


def _text(kind: str, config: Any, lengths: list[int]) -> Batch:
    rows = len(lengths)
    real = torch.arange(_LENGTH) < torch.tensor(lengths)[:, None]
    padding = getattr(config.get_text_config(), "pad_token_id", None) or 0
    ids = _words(rows, _LENGTH).masked_fill(~real, max(padding, 0))
    batch = {"input_ids": ids, "labels": ids.clone()}
    if kind != "causal":
        batch["labels"] = _words(rows, _LENGTH)
    if real.all():
        return batch

    batch["attention_mask"] = real.long()
    if kind != "causal" and config.is_encoder_decoder:
        # An answer's length has nothing to do with its question's.
        real = real.flip(0)
        # Some models cannot derive these from a row without labels.
        batch["decoder_input_ids"] = batch["labels"].roll(1, 1)
    batch["labels"][~real] = IGNORED
    return batch


def _words(*shape: int) -> torch.Tensor:
    return torch.randint(WORDS.start, WORDS.stop, shape)
