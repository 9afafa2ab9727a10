"""Which models there are. Importing this does not import torch, which takes seconds."""

from __future__ import annotations

from typing import NamedTuple


class Kind(NamedTuple):
    auto_class: str
    mapping: str


KINDS = {
    "causal": Kind("AutoModelForCausalLM", "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES"),
    "seq2seq": Kind("AutoModelForSeq2SeqLM", "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES"),
    "masked": Kind("AutoModelForMaskedLM", "MODEL_FOR_MASKED_LM_MAPPING_NAMES"),
    "image": Kind(
        "AutoModelForImageClassification", "MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES"
    ),
}


def model_types(kind: str) -> list[str]:
    from transformers.models.auto import modeling_auto

    return list(getattr(modeling_auto, KINDS[kind].mapping))
