"""Hugging Face models, built from small configs and split as they are."""

import copy

import opweave
import peft
import pytest
import torch
import transformers as hf
from opweave.torch import Pipeline, _numbering
from pool import on_processes
from safetensors.torch import load_file
from torch.nn import functional as F
from training import assert_refused, assert_trains_alike, close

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


def own_loss(output, _):
    return output.loss


def labelled(steps=3):
    return [(x, None, kwargs | {"labels": y}) for x, y, kwargs in text(steps)]


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**LLAMA))


@pytest.mark.parametrize("number", [torch.tensor, int])
@on_processes()
def test_num_items_in_batch(number):
    batches = [(x, y, kwargs | {"num_items_in_batch": number(50)}) for x, y, kwargs in labelled()]
    assert_trains_alike(llama(), ["model.layers.2"], own_loss, batches)


@on_processes()
def test_a_router_loss_that_is_switched_on_later():
    def switch(model, step):
        model.config.output_router_logits = step >= 2

    config = hf.MixtralConfig(**LLAMA, num_local_experts=3, router_aux_loss_coef=1.0)
    model, split = hf.MixtralForCausalLM(config), ["model.layers.2"]
    assert_trains_alike(model, split, own_loss, labelled(4), between=switch, microbatches=1)


@on_processes()
def test_a_model_that_peft_wraps_sends_no_cache():
    model = peft.get_peft_model(llama(), peft.LoraConfig(task_type="CAUSAL_LM"))
    depart, sent = _numbering.Numbering.depart, set()

    def counting(*args):
        labels, tensors = depart(*args)
        sent.add(len(tensors))
        return labels, tensors

    split = ["base_model.model.model.layers.2"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_numbering.Numbering, "depart", counting)
        assert_trains_alike(model, split, own_loss, labelled(1))
        by_default = set(sent)
        batches = [(x, y, kwargs | {"use_cache": False}) for x, y, kwargs in labelled(1)]
        sent.clear()
        assert_trains_alike(model, split, own_loss, batches)
    assert by_default == sent and model.config.use_cache


@on_processes()
def test_packed_documents_need_the_cache_to_be_turned_off():
    ids = torch.randint(WORDS, (4, 8))
    packed = {"labels": ids, "position_ids": torch.arange(8).expand(4, 8) % 5}
    assert_refused("use_cache=False", llama(), ["model.layers.2"], own_loss, [(ids, None, packed)])
    batches = [(ids, None, packed | {"use_cache": False})]
    assert_trains_alike(llama(), ["model.layers.2"], own_loss, batches)


@on_processes()
def test_decoding_with_a_cache():
    model, ids, seen = llama().eval(), torch.randint(WORDS, (4, 8)), []
    expected = model(ids).logits

    def keep(output, _):
        seen.append(output.logits)
        return output.logits.mean()

    pipe, cache = Pipeline(model, ["model.layers.2"], keep), hf.DynamicCache()
    for part in ids.split([6, 1, 1], dim=1):
        pipe.evaluate(part, past_key_values=cache, use_cache=True)
    if pipe.rank == 1:
        close(torch.cat(seen, dim=1), expected, "logits")


@on_processes()
def test_saving_and_generating_need_the_whole_state():
    model, [(x, _, kwargs)] = llama(), labelled(1)
    whole, pipe = copy.deepcopy(model), Pipeline(model, ["model.layers.2"])
    pipe.step(x, **kwargs)
    for call in (lambda: model.generate(x), lambda: model.save_pretrained(f"no{pipe.rank}")):
        with pytest.raises(opweave.UsageError, match="is on another rank"):
            call()
    if state := pipe.state_dict():
        model.save_pretrained("whole", state_dict=state)
        close(hf.LlamaForCausalLM.from_pretrained("whole")(x).logits, whole(x).logits, "logits")


@pytest.mark.parametrize("config", [hf.LlamaConfig(**LLAMA), hf.MixtralConfig(**LLAMA)])
@on_processes()
def test_a_model_on_the_meta_device_loads_its_checkpoint(config):
    whole, [(x, _, kwargs)] = hf.AutoModelForCausalLM.from_config(config), labelled(1)
    folder = f"{config.model_type}{opweave.join().rank}"
    whole.save_pretrained(folder)
    with torch.device("meta"):
        model = hf.AutoModelForCausalLM.from_config(config)
    pipe = Pipeline(model, ["model.layers.2"])
    pipe.load_state_dict(load_file(f"{folder}/model.safetensors"))
    close(pipe.step(x, **kwargs), whole(x, **kwargs).loss.item(), "loss")


@on_processes()
def test_speech_with_a_summed_loss_dropped_layers_and_masks_from_numpy():
    convolutions = {"conv_dim": (8, 8), "conv_stride": (4, 4), "conv_kernel": (8, 8)}
    positions = {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
    config = hf.Wav2Vec2Config(**SMALL, **convolutions, **positions, layerdrop=0.5)
    model, sound = hf.Wav2Vec2ForCTC(config), torch.randn(8, 800)
    labels = torch.randint(1, WORDS, (8, 5))
    expected = copy.deepcopy(model).eval()(sound, labels=labels).loss.item()
    pipe = Pipeline(model, ["wav2vec2.encoder.layers.2"])
    assert pipe.evaluate(sound, labels=labels) == pytest.approx(expected, rel=1e-5)
    for _ in range(8):
        assert pipe.step(sound, labels=labels) == pytest.approx(expected, rel=0.2)
