"""A small model whose `forward` each test writes for itself."""

import torch
from torch import nn

SPLIT = ["blocks.1", "blocks.3"]


class Net(nn.Module):
    """Its head is declared before the modules that run first."""

    def __init__(self, flow, block=None):
        super().__init__()
        self.head = nn.Linear(6, 6)
        self.blocks = nn.ModuleList((block or Block)() for _ in range(4))
        self.stem = nn.Linear(6, 6)
        self.scale = nn.Parameter(torch.randn(6))
        self.flow = flow

    def forward(self, x):
        return self.flow(self, x)

    def chain(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(x)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(6, 6)

    def forward(self, x):
        return self.linear(x).tanh()


class Clipping(Block):
    """Only for large values does it scale by something that all rows have a part in."""

    def __init__(self, reads, by_row):
        super().__init__()
        self.reads, self.by_row = reads, by_row

    def forward(self, x):
        if self.reads(x.abs().max()) > 50:
            x = x / (x.abs().amax(1, True) / 50).clamp(min=1) if self.by_row else x / x.abs().max()
        return super().forward(x / 2)


def plain(net, x):
    return net.chain(net.stem(x))
