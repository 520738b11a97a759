"""Small architectures for rows, ids and sets. Each gives (batch, 3), or one number for a row."""

import torch
from torch import nn
from torch.nn import functional as F


def mlp():
    return nn.Sequential(
        *(nn.Linear(6, 8), nn.ReLU(), nn.BatchNorm1d(8), nn.Dropout(0.1)),
        *(nn.Linear(8, 5), nn.SELU(), nn.Linear(5, 3), nn.Softmax(1)),
    )


class Experts(nn.Module):
    """Each row goes to its best two of four experts."""

    def __init__(self):
        super().__init__()
        self.router, self.head = nn.Linear(6, 4), nn.Linear(5, 3)
        self.experts = nn.Parameter(torch.zeros(4, 6, 5))

    def forward(self, x):
        scores = self.router(x)
        best, chosen = scores.topk(2)
        shares = torch.zeros_like(scores).scatter(1, chosen, best.softmax(1))
        answers = torch.einsum("bi,eio->beo", x, self.experts).tanh()
        return self.head((shares[:, :, None] * answers).sum(1))


class FactorizationMachine(nn.Module):
    def __init__(self):
        super().__init__()
        self.factors, self.effects = nn.Embedding(70, 4), nn.Embedding(70, 1)
        self.bias = nn.Parameter(torch.zeros(1))

    def forward(self, ids):
        v = self.factors(ids)
        pairs = 0.5 * (v.sum(1) ** 2 - (v**2).sum(1)).sum(1, keepdim=True)
        return self.bias + self.effects(ids).sum(1) + pairs


class TwoTowers(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows, self.items = nn.Linear(6, 4), nn.Embedding(70, 4)

    def forward(self, x, ids):
        return 5 * (F.normalize(self.rows(x)) * F.normalize(self.items(ids).mean(1))).sum(1, True)


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.strength = nn.Linear(6, 6), nn.Parameter(torch.ones(()))

    def forward(self, x):
        return x + self.strength * F.softplus(self.layer(x))


def rezero():
    """Residual layers, each scaled by one learnt number."""
    return nn.Sequential(Gate(), Gate(), nn.Linear(6, 3))


class GraphNetwork(nn.Module):
    """Messages along fixed edges, summed at the node that they arrive at."""

    def __init__(self):
        super().__init__()
        self.register_buffer("senders", torch.tensor([0, 1, 2, 3, 0, 2]))
        self.register_buffer("receivers", torch.tensor([1, 2, 1, 0, 3, 1]))
        self.embed, self.message, self.head = nn.Linear(9, 5), nn.Linear(5, 5), nn.Linear(5, 3)

    def forward(self, x):
        x = self.embed(x)
        sent = self.message(x[:, self.senders]).tanh()
        x = x.scatter_add(1, self.receivers[None, :, None].expand_as(sent), sent)
        return self.head(x.max(1).values)
