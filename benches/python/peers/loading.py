"""Reads a Llama of 1.1 GB. Prints the worst rank's peak memory over its imports, and its limit.

Both are in MiB. The limit is the rank's share and a quarter, and one block.
"""

import re
import sys
import tempfile
from pathlib import Path

import torch
from opweave.torch import Pipeline
from transformers import LlamaConfig, LlamaForCausalLM

SIZE = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 16}


def memory(field: str) -> float:
    status = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+)", status)[0]) / 1024


def write(folder: str) -> None:
    config = LlamaConfig(vocab_size=32000, num_hidden_layers=16, **SIZE)
    LlamaForCausalLM(config).save_pretrained(folder)


def read(folder: str) -> None:
    # Transformers imports much only when it is first used.
    with tempfile.TemporaryDirectory() as tiny:
        config = LlamaConfig(vocab_size=8, num_hidden_layers=1, hidden_size=32, intermediate_size=8)
        LlamaForCausalLM(config).save_pretrained(tiny)
        LlamaForCausalLM.from_pretrained(tiny)
    imports = memory("VmRSS")
    pipe = Pipeline.from_pretrained(folder)
    peak = memory("VmHWM") - imports
    share = sum(one.nbytes for one in pipe.parameters()) / 2**20
    with torch.device("meta"):
        block = type(pipe.model.model.layers[0])(pipe.model.config, 0)
    limit = 1.25 * share + sum(one.nbytes for one in block.parameters()) / 2**20
    peak, limit = max(pipe._group.gather((peak, limit)), key=lambda one: one[0] / one[1])
    if pipe.rank == 0:
        print(peak, limit)


if __name__ == "__main__":
    {"write": write, "read": read}[sys.argv[1]](sys.argv[2])
