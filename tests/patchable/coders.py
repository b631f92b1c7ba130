"""Stand-ins for sparse autoencoders, with the calls of the libraries that test_real_autoencoders.py checks."""

from types import SimpleNamespace

import torch
from torch import nn

SIZE = 30


class Plain:
    """No module, and no settings."""

    def __init__(self, width, seed=0):
        generator = torch.Generator().manual_seed(seed)
        self.into, self.out = (torch.randn(SIZE, width, generator=generator) / width**0.5 for _ in range(2))
        self.bias = torch.randn(width, generator=generator)

    def encode(self, x):
        return ((x - self.bias / 4) @ self.into.T).relu()

    def decode(self, features):
        return features @ self.out + self.bias

    def features(self, x):
        """Densely, for the twin."""
        return self.encode(x)

    def directions(self, x):
        """[token, feature, width]: what one unit of each feature adds to `x`."""
        return self.out.expand(len(x), -1, -1)


class Normalising(Plain):
    """Like SAELens, it keeps its input's scale for one call of `decode`."""

    def encode(self, x):
        self.scale = x.norm(dim=-1, keepdim=True)
        return super().encode(5 * x / self.scale)

    def decode(self, features):
        return super().decode(features) * vars(self).pop("scale") / 5

    def directions(self, x):
        return self.out * x.norm(dim=-1)[:, None, None] / 5


class TopK(Plain, nn.Module):
    """Like sparsify, it gives and takes values and indices. Its dtype is not the model's."""

    def __init__(self, width, seed=0):
        nn.Module.__init__(self)
        Plain.__init__(self, width, seed)
        self.weight = nn.Parameter(self.into.double())

    def encode(self, x):
        before = (x @ self.weight.T).relu()
        return *before.topk(4), before

    def decode(self, values, indices):
        return nn.functional.embedding_bag(indices, self.out.double(), per_sample_weights=values, mode="sum")

    def features(self, x):
        values, indices, before = self.encode(x.double())
        return torch.zeros_like(before).scatter(1, indices, values).float()


def with_settings(coder, **metadata):
    coder.cfg = SimpleNamespace(metadata=SimpleNamespace(**metadata))
    return coder
