"""Fine-tunes distilgpt2 on a text file, as a pipeline over the job's ranks.

    opweave run -n 2 -- python finetune.py book.txt --out tuned.pt

It needs torch and transformers. `model.load_state_dict(torch.load("tuned.pt"))` loads the result.
"""

import argparse
import os
from pathlib import Path
from typing import Any

import torch
from opweave.torch import Pipeline
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "distilbert/distilgpt2"


def next_token_loss(output: Any, target: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.cross_entropy(output.logits.flatten(0, 1), target.flatten())


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tunes distilgpt2 on a text file.")
    parser.add_argument("text", type=Path, help="a text file in UTF-8")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--rows", type=int, default=8, help="sequences in a batch")
    parser.add_argument("--length", type=int, default=64, help="tokens in a sequence")
    parser.add_argument("--device", default="cpu", help="cpu, or cuda for one GPU on each rank")
    parser.add_argument("--out", type=Path, help="where to save the weights")
    args = parser.parse_args()

    text = args.text.read_text(encoding="utf-8-sig")
    tokens = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(text, verbose=False).input_ids)
    if len(tokens) <= args.length:
        parser.error(f"{args.text} has {len(tokens)} tokens, too few for --length {args.length}")
    sequences = tokens.unfold(0, args.length + 1, 1)

    model = AutoModelForCausalLM.from_pretrained(MODEL).train()
    ranks, layers = int(os.environ.get("WORLD_SIZE", 1)), model.config.n_layer
    split = [f"transformer.h.{layers * rank // ranks}" for rank in range(1, ranks)]
    pipe = Pipeline(model, split=split, loss=next_token_loss, microbatches=4, device=args.device)
    optimizer = torch.optim.AdamW(pipe.parameters(), lr=5e-5)

    # The same seed gives every rank the same batches.
    torch.manual_seed(0)
    for step in range(1, args.steps + 1):
        batch = sequences[torch.randint(len(sequences), (args.rows,))]
        optimizer.zero_grad()
        loss = pipe.step(batch[:, :-1], batch[:, 1:])
        pipe.clip_grad_norm_(1.0)
        optimizer.step()
        if pipe.rank == 0:
            print(f"step {step}: loss {loss:.4f}", flush=True)

    if args.out and (state := pipe.state_dict()):
        torch.save(state, args.out)


if __name__ == "__main__":
    main()
