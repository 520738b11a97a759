"""Small recurrent and attention architectures. Each gives (batch, 3), or logits for each token."""

import math

import torch
from torch import nn
from torch.nn import functional as F

WORDS, WIDTH, LONGEST = 70, 8, 12


def heads(x, count):
    return x.view(x.shape[0], x.shape[1], count, -1).transpose(1, 2)


def merged(x):
    return x.transpose(1, 2).flatten(2)


def angles():
    return torch.arange(LONGEST)[:, None] * 100 ** -(torch.arange(0, WIDTH, 2) / WIDTH)


class Recurrent(nn.Module):
    def __init__(self, kind, **options):
        super().__init__()
        self.words = nn.Embedding(WORDS, WIDTH)
        self.cell = kind(WIDTH, 5, batch_first=True, **options)
        self.head = nn.Linear(10 if self.cell.bidirectional else 5, 3)

    def forward(self, ids):
        return self.head(self.cell(self.words(ids))[0].mean(1))


class TextCNN(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(8, 3)
        self.filters = nn.ModuleList(nn.Conv1d(WIDTH, 4, n) for n in (2, 3))

    def forward(self, ids):
        x = self.words(ids).transpose(1, 2)
        return self.head(torch.cat([conv(x).amax(2) for conv in self.filters], 1))


class Transformer(nn.Module):
    """PyTorch's own encoder layer, over sinusoidal positions."""

    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, 3)
        self.register_buffer("table", torch.stack([angles().sin(), angles().cos()], 2).flatten(1))
        self.layer = nn.TransformerEncoderLayer(WIDTH, 2, 12, batch_first=True)

    def forward(self, ids):
        x = self.words(ids) * math.sqrt(WIDTH) + self.table[: ids.shape[1]]
        return self.head(self.layer(x).mean(1))


class Block(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.norm = nn.LayerNorm(WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 12), activation, nn.Linear(12, WIDTH)
        )

    def forward(self, x, attend=F.scaled_dot_product_attention):
        q, k, v = (heads(part, 2) for part in self.qkv(self.norm(x)).split(WIDTH, 2))
        x = x + self.out(merged(attend(q, k, v)))
        return x + self.mlp(x)


class ViT(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.block = nn.Conv2d(3, WIDTH, 4, 4), Block(nn.GELU())
        self.token = nn.Parameter(torch.zeros(1, 1, WIDTH))
        self.places, self.head = nn.Parameter(torch.zeros(1, 5, WIDTH)), nn.Linear(WIDTH, 3)

    def forward(self, x):
        x = self.patches(x).flatten(2).transpose(1, 2)
        x = torch.cat([self.token.expand(x.shape[0], -1, -1), x], 1) + self.places
        return self.head(self.block(x)[:, 0])


class Bert(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places, self.kinds = (nn.Embedding(n, WIDTH) for n in (WORDS, LONGEST, 2))
        self.block = Block(nn.GELU())
        self.head = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 3))

    def forward(self, ids, mask):
        x = self.words(ids) + self.places(torch.arange(ids.shape[1])) + self.kinds(ids % 2)
        bias = (1 - mask[:, None, None].float()) * torch.finfo(torch.float32).min

        def attend(q, k, v):
            return (q @ k.transpose(2, 3) / math.sqrt(q.shape[3]) + bias).softmax(-1) @ v

        return self.head(self.block(x, attend)[:, 0])


class TiedGpt(nn.Module):
    """The embedding is the last layer too."""

    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Embedding(LONGEST, WIDTH)
        self.block = Block(nn.GELU("tanh"))
        self.register_buffer("seen", torch.ones(LONGEST, LONGEST).tril())

    def forward(self, ids):
        n = ids.shape[1]

        def attend(q, k, v):
            scores = torch.einsum("bhqd,bhkd->bhqk", q, k) * 0.5
            return scores.masked_fill(self.seen[:n, :n] == 0, -math.inf).softmax(-1) @ v

        x = self.block(self.words(ids) + self.places(torch.arange(n)), attend)
        return F.linear(x, self.words.weight)


class RMSNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


class Llama(nn.Module):
    """Rotary positions, from a cache or else from the frequencies, and grouped queries."""

    def __init__(self, cached):
        super().__init__()
        self.cached, self.words = cached, nn.Embedding(WORDS, WIDTH)
        self.first, self.second = RMSNorm(), RMSNorm()
        self.q, self.k, self.v, self.gate, self.up, self.head = (
            nn.Linear(WIDTH, n, bias=False) for n in (32, 16, 16, 12, 12, WORDS)
        )
        self.out, self.down = (nn.Linear(n, WIDTH, bias=False) for n in (32, 12))
        self.register_buffer("rates", angles()[1])
        self.register_buffer("cos", angles().repeat(1, 2).cos())
        self.register_buffer("sin", angles().repeat(1, 2).sin())

    def forward(self, ids, mask):
        n = ids.shape[1]
        if self.cached:
            cos, sin = self.cos[:n], self.sin[:n]
        else:
            places = (mask.cumsum(1) - 1).float()
            turns = (self.rates[None, :, None] @ places[:, None]).transpose(1, 2)
            turns = torch.cat([turns, turns], 2)[:, None]
            cos, sin = turns.cos(), turns.sin()

        def rotated(x):
            return x * cos + torch.cat([-x[..., 4:], x[..., :4]], -1) * sin

        x = self.words(ids)
        h = self.first(x)
        q, k, v = rotated(heads(self.q(h), 4)), rotated(heads(self.k(h), 2)), heads(self.v(h), 2)
        k, v = (t[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for t in (k, v))
        allowed = (torch.ones(n, n).tril() > 0) & (mask[:, None, None] > 0)
        x = x + self.out(merged(F.scaled_dot_product_attention(q, k, v, allowed)))
        h = self.second(x)
        return self.head(x + self.down(F.silu(self.gate(h)) * self.up(h)))


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.across, self.within, self.head = nn.Linear(4, 4), nn.Linear(9, 18), nn.Linear(9, 3)

    def forward(self, x):
        x = x + self.across(x.transpose(1, 2)).transpose(1, 2).tanh()
        return self.head((x + F.glu(self.within(x))).logsumexp(1))
