"""Ten steps of distilgpt2: alone, to save what happens, or as a job, to compare with that."""

import os
import sys
from pathlib import Path

import torch
from opweave.torch import Pipeline
from torch.nn import functional as F
from transformers import AutoModelForCausalLM

STEPS = 10
SPLITS = {2: ["transformer.h.3"], 3: ["transformer.h.2", "transformer.h.4"]}


def loss(output, target):
    return F.cross_entropy(output.logits.flatten(0, 1), target.flatten())


def batch(step):
    generator = torch.Generator().manual_seed(step)
    rows, length = 2 + step % 2, 4 + step % 3
    ids = torch.randint(50257, (rows, length + 1), generator=generator)
    mask = torch.ones(rows, length, dtype=torch.long)
    mask[0, -1] = 0
    return ids[:, :-1], ids[:, 1:].masked_fill(mask == 0, -100), mask


def difference(ours, theirs):
    return torch.dist(ours, theirs, p=torch.inf).item()


model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
folder = Path(sys.argv[1])

if "RANK" not in os.environ:
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    for step in range(STEPS):
        x, y, mask = batch(step)
        optimizer.zero_grad()
        value = loss(model(x, attention_mask=mask), y)
        value.backward()
        gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
        torch.save((value.item(), gradients), folder / f"{step}.pt")
        optimizer.step()
    torch.save(model.state_dict(), folder / "weights.pt")
    sys.exit()

total = sum(parameter.numel() for parameter in model.parameters())
split = SPLITS[int(os.environ["WORLD_SIZE"])]
pipe = Pipeline(model, split, loss, microbatches=2, count=lambda y: (y >= 0).sum())
optimizer = torch.optim.SGD(pipe.parameters(), lr=1e-3)
worst = {"loss": 0.0, "gradients": 0.0, "weights": 0.0}
for step in range(STEPS):
    x, y, mask = batch(step)
    value, gradients = torch.load(folder / f"{step}.pt", mmap=True)
    optimizer.zero_grad()
    worst["loss"] = max(worst["loss"], abs(pipe.step(x, y, attention_mask=mask) - value))
    for name, parameter in pipe.named_parameters():
        worst["gradients"] = max(worst["gradients"], difference(parameter.grad, gradients[name]))
    optimizer.step()

state, expected = pipe.state_dict(), torch.load(folder / "weights.pt", mmap=True)
assert list(state) == (list(expected) if pipe.rank == 0 else [])
worst["weights"] = max((difference(state[name], expected[name]) for name in state), default=0.0)
held = sum(parameter.numel() for parameter in model.parameters()) / total
print(f"holds {held:.0%}, differs by {worst}")
assert held < 0.75
assert all(value <= 1e-5 for value in worst.values())
