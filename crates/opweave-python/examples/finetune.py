"""Fine-tunes a language model on the lines of a text file. Run it again, and it resumes."""

import argparse
from pathlib import Path
from random import Random  # Seeded by the step, it gives all ranks and resumed runs the same batch.

import torch
from opweave.torch import Pipeline
from transformers import AutoTokenizer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--out", type=Path, default="tuned")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--lr", type=float, default=5e-5)
parser.add_argument("--copies", type=int, default=1, help="copies of the pipeline")
args = parser.parse_args()

text = args.text.read_text("utf-8-sig").strip() or parser.error(f"{args.text} is empty")
tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="right")
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
lines = [line + tokenizer.eos_token for line in text.splitlines() if line.strip()]
rows = tokenizer(lines, max_length=128, truncation=True, return_overflowing_tokens=True).input_ids
torch.manual_seed(0)
options = {"dtype": "float32", "device": "cuda" if torch.cuda.is_available() else "cpu"}
pipe = Pipeline.from_pretrained(args.model, data_parallel=args.copies, **options)
pipe.model.train()
optimizer = pipe.optimizer(torch.optim.AdamW, lr=args.lr)
run = [args.model, args.lr, Random(text).random()]  # The last is a fingerprint of the text.
saved = pipe.load(args.out / "checkpoints", optimizer) or {"step": 0, "run": run}
if saved["run"] != run:
    raise SystemExit(f"{args.out} has a run with another text, --model or --lr: choose a new --out")
for step in range(saved["step"] + 1, args.steps + 1):
    batch = tokenizer.pad({"input_ids": Random(step).choices(rows, k=8)}, return_tensors="pt")
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    optimizer.zero_grad()
    loss = pipe.step(batch, labels=labels)
    pipe.clip_grad_norm_(1.0)
    optimizer.step()
    if pipe.rank == 0:
        print(f"step {step}: loss {loss:.4f}")
    if pipe.stopping or step % 100 == 0 or step == args.steps:
        pipe.save(args.out / "checkpoints", optimizer, step=step, run=run)
    if pipe.stopping:
        raise SystemExit(f"stopped after step {step}")
pipe.save_pretrained(args.out / "model")
if pipe.rank == 0:
    tokenizer.save_pretrained(args.out / "model")
