"""Trains a pipeline over NCCL, and compares it with one process on the CPU.

    python gpu_pipeline.py

It needs the wheel, torch and one GPU, which its two ranks share. With `cpu` as its argument it
runs without a GPU, which checks only the script itself.
"""

import copy
import os
import sys

import opweave
import torch
from opweave.torch import Pipeline
from torch import nn
from torch.nn import functional as F

DEVICE = sys.argv[1] if len(sys.argv) > 1 else "cuda:0"
# NCCL refuses two ranks on one GPU, unless it takes them to be on different hosts.
NCCL = {
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_NET": "Socket",
    "NCCL_IB_DISABLE": "1",
    "NCCL_P2P_DISABLE": "1",
    "NCCL_SHM_DISABLE": "1",
    "NCCL_NVLS_ENABLE": "0",
}


def loss(logits, target):
    return F.cross_entropy(logits.flatten(0, 1), target.flatten())


def train(schedule, split):
    torch.manual_seed(0)
    layers = [nn.TransformerEncoderLayer(32, 4, 64, 0.0, batch_first=True) for _ in range(4)]
    whole = nn.Sequential(nn.Embedding(50, 32), *layers, nn.Linear(32, 50))
    whole[-1].weight = whole[0].weight
    with Pipeline(copy.deepcopy(whole), split, loss, 4, schedule, device=DEVICE) as pipe:
        optimizers = [torch.optim.SGD(one.parameters(), lr=0.01) for one in (pipe, whole)]
        for rows, length in [(8, 16), (7, 5), (2, 9)]:
            x, y = torch.randint(50, (2, rows, length))
            expected = loss(whole(x), y)
            expected.backward()
            torch.testing.assert_close(pipe.step(x, y), expected.item(), rtol=1e-4, atol=0)
            for name, parameter in pipe.named_parameters():
                wanted = whole.get_parameter(name).grad.to(DEVICE)
                torch.testing.assert_close(parameter.grad, wanted, rtol=1e-3, atol=1e-4)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        pipe.verify(x, y)
        state = pipe.state_dict()
    if pipe.rank == 0:
        torch.testing.assert_close(state, whole.state_dict(), rtol=1e-3, atol=1e-4)
        print(f"{schedule} on {DEVICE} equals one process on the CPU")


if "RANK" in os.environ:
    os.environ["NCCL_HOSTID"] = f"rank-{os.environ['RANK']}"
    train("1f1b", ["3"])
    train("zero-bubble-v", ["2", "3", "4"])
else:
    # The job's keeper has to find the package too, which may just lie beside this script.
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
    role = opweave.Role([sys.executable, __file__, DEVICE], replicas=2, env=NCCL)
    status = opweave.run(opweave.JobSpec(role, name="gpu-pipeline", on="local", timeout="4m"))
    print(status)
    sys.exit(not status.succeeded)
