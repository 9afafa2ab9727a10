"""Hugging Face models, built from small configs and split as they are."""

import pytest
import torch
import transformers as hf
from torch.nn import functional as F
from training import assert_trains_alike

WORDS = 50
SMALL = {
    "vocab_size": WORDS,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
}
GPT2 = {**SMALL, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
LLAMA = {**SMALL, "num_key_value_heads": 1, "tie_word_embeddings": True}
BERT = {**SMALL, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def loss(output, target):
    return F.cross_entropy(output.logits.flatten(0, 1), target.flatten())


def text(steps=3, **kwargs):
    """Padded batches whose rows and lengths change. The second has no padding at all."""
    batches = []
    for step in range(steps):
        rows, length = [6, 4, 3, 9][step % 4], 5 + step % 3 * 2
        ids, target = torch.randint(WORDS, (2, rows, length))
        lengths = torch.randint(length if step == 1 else 2, length + 1, (rows, 1))
        mask = (torch.arange(length) < lengths).long()
        batches.append(
            (ids, target.masked_fill(mask == 0, -100), {"attention_mask": mask} | kwargs)
        )
    return batches


@pytest.mark.parametrize("split", [["model.layers.2"], ["model.layers.1", "model.layers.2"]])
def test_llama_for_ten_steps(split):
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**LLAMA))
    held = assert_trains_alike(model, split, loss, text(10))
    tied = [rank for rank, names in enumerate(held) if "model.embed_tokens.weight" in names]
    assert tied == [0, len(split)]


@pytest.mark.parametrize("schedule", ["1f1b", "zero-bubble"])
@pytest.mark.parametrize(
    ("build", "split"),
    [
        (lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**GPT2)), ["transformer.h.1", "lm_head"]),
        (
            lambda: hf.BertForMaskedLM(hf.BertConfig(**BERT)),
            ["bert.encoder.layer.0", "bert.encoder.layer.2"],
        ),
        # Its last norm is declared before its layers.
        (
            lambda: hf.OPTForCausalLM(hf.OPTConfig(**SMALL, ffn_dim=32, dropout=0.0)),
            ["model.decoder.layers.1", "model.decoder.layers.2"],
        ),
        (
            lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**LLAMA, attn_implementation="eager")),
            ["model.layers.1.mlp", "model.norm"],
        ),
    ],
    ids=["gpt2", "bert", "opt", "llama"],
)
def test_language_models(build, split, schedule):
    assert_trains_alike(build(), split, loss, text(), schedule=schedule)


@pytest.mark.parametrize("split", [["encoder.block.1", "decoder.block.1"], ["decoder.block.1"]])
def test_t5_passes_its_position_bias_and_its_encoders_output(split):
    config = hf.T5Config(
        vocab_size=WORDS, d_model=16, d_kv=8, d_ff=32, num_layers=2, num_heads=2, dropout_rate=0.0
    )
    batches = [(x, y, kwargs | {"decoder_input_ids": x.flip(1)}) for x, y, kwargs in text()]
    assert_trains_alike(hf.T5ForConditionalGeneration(config), split, loss, batches)


def test_a_mixture_of_experts_keeps_the_router_loss_of_every_layer():
    config = hf.MixtralConfig(**LLAMA, num_local_experts=3, router_aux_loss_coef=1.0)

    def with_router_loss(output, target):
        return loss(output, target) + output.aux_loss

    # The router's loss is not a mean over rows, so only one microbatch can equal the batch.
    batches = text(output_router_logits=True)
    model = hf.MixtralForCausalLM(config)
    assert_trains_alike(model, ["model.layers.2"], with_router_loss, batches, microbatches=1)


def test_a_cache_and_all_hidden_states_if_they_are_asked_for():
    def with_extras(output, target):
        first_keys = output.past_key_values.layers[0].keys
        return loss(output, target) + (first_keys.mean() + sum(output.hidden_states).mean())

    batches = [
        (x, y.clamp(min=0), kwargs)
        for x, y, kwargs in text(use_cache=True, output_hidden_states=True)
    ]
    model = hf.GPT2LMHeadModel(hf.GPT2Config(**GPT2))
    assert_trains_alike(model, ["transformer.h.1", "transformer.h.2"], with_extras, batches)


@pytest.mark.parametrize("schedule", ["1f1b", "zero-bubble"])
def test_gradient_checkpointing(schedule):
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**LLAMA))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    split = ["model.layers.2"]
    assert_trains_alike(model, split, loss, text(), schedule=schedule)


def test_a_vision_transformer_with_its_own_loss():
    config = hf.ViTConfig(**BERT, image_size=8, patch_size=4, num_labels=3)
    model = hf.ViTForImageClassification(config)
    second = next(name for name, _ in model.named_modules() if name.endswith(".1"))
    batches = [(torch.randn(5, 3, 8, 8), None, {"labels": torch.randint(3, (5,))})] * 2
    assert_trains_alike(model, [second], lambda output, _: output.loss, batches)
