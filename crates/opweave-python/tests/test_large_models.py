"""Models that no rank holds whole: read from Transformers' files, written to them, or made anew."""

import os
from pathlib import Path

import opweave
import peft
import pytest
import torch
import transformers as hf
from nets import Net, plain
from opweave.torch import CheckpointError, Pipeline, _pretrained, _weights
from pool import on_processes
from safetensors.torch import load_file
from test_architectures import BERT, GPT2, LLAMA, SMALL, text
from torch import nn
from torch.nn import functional as F
from training import close, on_ranks, vectors

MODELS = {
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**LLAMA)),
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**GPT2)),
    "bert": lambda: hf.BertForMaskedLM(hf.BertConfig(**BERT)),
    # Its files have a tensor for each expert, and the model one for all.
    "mixtral": lambda: hf.MixtralForCausalLM(hf.MixtralConfig(**SMALL, num_key_value_heads=1)),
    "t5": lambda: hf.T5ForConditionalGeneration(
        hf.T5Config(
            vocab_size=50, d_model=16, d_kv=8, d_ff=16, num_layers=2, decoder_start_token_id=0
        )
    ),
}


def on_rank_0(function):
    """Of the ranks of `on_processes`, which then go on together."""
    if opweave.join().rank == 0:
        function()
    Pipeline(nn.Linear(1, 1), data_parallel=2).close()


def keys_in(folder):
    return {key for path in Path(folder).glob("*.safetensors") for key in load_file(path)}


def train(pipe, whole, steps=2):
    ours, theirs = pipe.optimizer(torch.optim.SGD, lr=0.1), torch.optim.SGD(whole.parameters(), 0.1)
    torch.manual_seed(1)
    for ids, labels, kwargs in text(steps):
        (loss := whole(ids, labels=labels, **kwargs).loss).backward()
        close(pipe.step(ids, labels=labels, **kwargs), loss.item(), "the loss")
        for optimizer in (ours, theirs):
            optimizer.step()
            optimizer.zero_grad()
    return ids


@pytest.mark.parametrize("name", list(MODELS))
@on_processes(2)
def test_a_folder_is_read_trained_and_written(name):
    on_rank_0(lambda: MODELS[name]().save_pretrained(name, max_shard_size="10KB"))
    keys, kind = keys_in(name), type(MODELS[name]())
    whole = kind.from_pretrained(name)
    with pytest.MonkeyPatch.context() as patch:
        # As for a large model.
        patch.setattr(_pretrained, "_LEAST_BYTES", 0)
        patch.setattr(_weights, "_LARGE_BYTES", 0)
        pipe = Pipeline.from_pretrained(name, microbatches=2)
    assert type(pipe.model) is kind
    ids = train(pipe, whole)
    output = pipe.predict(ids, labels=ids)
    close(output.logits, whole(ids, labels=ids).logits, "the logits")
    # Over the files that it came from, and then over its own.
    for _ in range(2):
        pipe.save_pretrained(name)
        again, report = kind.from_pretrained(name, output_loading_info=True)
        assert not any(report.values()) and keys_in(name) == keys
        close(again.state_dict(), whole.state_dict(), "the saved weights")


@on_processes(2)
def test_a_new_head_another_type_and_another_shape():
    on_rank_0(lambda: MODELS["bert"]().save_pretrained("base"))
    options = {"model_class": hf.AutoModelForSequenceClassification, "num_labels": 3}
    states = []
    for copies in (1, 2):
        torch.manual_seed(0)
        pipe = Pipeline.from_pretrained(
            "base", dtype=torch.float64, data_parallel=copies, **options
        )
        states.append(pipe.state_dict())
        assert pipe.predict(torch.ones(2, 3).long()).logits.shape == (2, 3)
    torch.testing.assert_close(*states, rtol=0, atol=0)
    assert all(one.dtype == torch.float64 for one in pipe.parameters())
    with pytest.raises(CheckpointError, match="ignore_mismatched_sizes"):
        Pipeline.from_pretrained("base", vocab_size=60)


@on_processes(2)
def test_weights_that_the_files_have_apart_are_not_tied():
    def write():
        model = hf.LlamaForCausalLM(hf.LlamaConfig(**LLAMA | {"tie_word_embeddings": False}))
        model.save_pretrained("apart")
        hf.LlamaConfig(**LLAMA).save_pretrained("apart")

    on_rank_0(write)
    train(Pipeline.from_pretrained("apart"), hf.LlamaForCausalLM.from_pretrained("apart"))


def test_a_weight_that_ignores_the_meta_device_is_read_too():
    config = hf.ImageGPTConfig(vocab_size=9, n_positions=4, n_embd=4, n_layer=1, n_head=1)
    nn.init.uniform_((model := hf.ImageGPTModel(config)).ln_f.weight)
    model.save_pretrained("old")
    close(Pipeline.from_pretrained("old").state_dict(), dict(model.state_dict()), "the weights")


@on_processes(2)
def test_lora_adapters_save_and_load():
    on_rank_0(lambda: MODELS["llama"]().save_pretrained("plain"))
    config = peft.LoraConfig(r=2, task_type="CAUSAL_LM", modules_to_save=["norm"])
    pipe = Pipeline.from_pretrained("plain", adapter=config)
    base, ids = hf.LlamaForCausalLM.from_pretrained("plain"), torch.arange(12).view(2, 6)
    before = base(ids).logits
    close(pipe.predict(ids).logits, before, "a new adapter's logits")
    optimizer = pipe.optimizer(torch.optim.Adam, lr=0.1)
    for _ in range(2):
        pipe.step(ids, labels=ids)
        optimizer.step()
    pipe.save_pretrained("adapter")
    pipe.save("lora", optimizer)
    tuned = pipe.predict(ids).logits
    assert (tuned - before).abs().max() > 0.01
    assert "model.safetensors.index.json" not in os.listdir("adapter")
    whole = peft.PeftModel.from_pretrained(base, "adapter", is_trainable=True)
    close(whole(ids).logits, tuned, "PEFT's logits")
    resumed = Pipeline.from_pretrained("plain", adapter=config, data_parallel=2)
    resumed.load("lora")
    close(resumed.predict(ids).logits, tuned, "the resumed logits")
    train(Pipeline.from_pretrained("adapter"), whole)


@pytest.mark.parametrize("name", ["llama", "gpt2", "bert", "mixtral"])
def test_a_model_is_made_from_scratch_alike_in_any_shape(name):
    def make(pipe):
        pipe.initialize()
        return pipe.state_dict()

    with torch.device("meta"):
        model = MODELS[name]()
    states = []
    for ranks, copies in [(1, 1), (3, 1), (4, 2)]:
        with pytest.MonkeyPatch.context() as patch:
            # Threads would take turns at drawing the seed.
            patch.setattr(torch, "randint", lambda *_, **__: 7)
            states.append(on_ranks(model, ranks, make, data_parallel=copies)[0])
        torch.testing.assert_close(states[-1], states[0], rtol=0, atol=0)
    for key, usual in MODELS[name]().state_dict().items():
        assert float(states[0][key].std()) == pytest.approx(float(usual.std()), rel=0.4), key
    weights = [one for one in states[0].values() if one.dim() > 1]
    assert len({float(one.flatten()[-1]) for one in weights}) >= len(weights) - 1


def test_a_weight_that_nothing_initializes_is_named():
    def by_hand(module):
        if isinstance(module, Net):
            nn.init.ones_(module.scale)

    with torch.device("meta"):
        model = Net(plain)
    with pytest.raises(opweave.UsageError, match="nothing initializes `scale`"):
        on_ranks(model, 2, lambda pipe: pipe.initialize())
    state, _ = on_ranks(model, 2, lambda pipe: pipe.initialize(by_hand) or pipe.state_dict())
    assert state["scale"].tolist() == [1] * 6


@pytest.mark.parametrize("copies", [1, 2])
def test_a_weight_that_was_placed_wrongly_moves_with_its_optimizers_state(copies, monkeypatch):
    monkeypatch.setattr(_weights, "_LARGE_BYTES", 0)
    x, y, _ = vectors(8)[0]

    def run(pipe, folder):
        pipe.load(folder, optimizer := pipe.optimizer(torch.optim.Adam, lr=0.1))
        held = [name for name, one in pipe.named_parameters() if one.numel()]
        pipe.save("at once", optimizer)
        for _ in range(2):
            optimizer.zero_grad()
            loss = pipe.step(x, y)
            optimizer.step()
        pipe.save(f"{folder}-{pipe.world_size}" if os.path.exists(folder) else folder, optimizer)
        return loss, held

    def on(model, ranks, **options):
        return on_ranks(model, ranks, lambda pipe: run(pipe, "ckpt"), loss=F.mse_loss, **options)

    on(Net(plain), 1)
    with torch.device("meta"):
        model = Net(plain)
    (loss, first), *_, (_, last) = on(model, 2 * copies, data_parallel=copies)
    assert "head.weight" in first and "head.weight" not in last
    close(loss, on(model, 1)[0][0], "the loss")
