"""Models of different shapes, each with a batch as the keywords of its own loss."""

import torch
import transformers
from torch import nn

MICROBATCHES = 8

Task = tuple[nn.Module, dict[str, torch.Tensor]]


def llama() -> Task:
    """With the proportions of Llama 2's layers. Its head costs as much as most of its layers."""
    config = transformers.LlamaConfig(
        vocab_size=16_384,
        hidden_size=128,
        intermediate_size=344,
        num_hidden_layers=12,
        num_attention_heads=4,
    )
    ids = torch.randint(config.vocab_size, (32, 64))
    return transformers.LlamaForCausalLM(config), {"input_ids": ids, "labels": ids}


def t5() -> Task:
    """Two stacks, tied embeddings, dropout, and several tensors across each cut."""
    config = transformers.T5Config(
        vocab_size=4096, d_model=128, d_kv=32, d_ff=512, num_layers=4, num_heads=4
    )
    config.decoder_start_token_id = 0
    ids, labels = (torch.randint(config.vocab_size, (32, length)) for length in (96, 48))
    return transformers.T5ForConditionalGeneration(config), {"input_ids": ids, "labels": labels}


def resnet() -> Task:
    """Early blocks hold the activations, and late ones the weights."""
    config = transformers.ResNetConfig(
        embedding_size=32, hidden_sizes=[32, 64, 128, 256], depths=[2] * 4, layer_type="basic"
    )
    config.num_labels = 100
    batch = {"pixel_values": torch.randn(64, 3, 96, 96), "labels": torch.randint(100, (64,))}
    return transformers.ResNetForImageClassification(config), batch
