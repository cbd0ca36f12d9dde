"""Small models, and the loop that trains them."""

import copy
import functools

import torch
from torch import nn
from torch.optim import SGD

from tests.scenarios.world import build, noise, takes

momentum_sgd = functools.partial(SGD, lr=0.05, momentum=0.9, weight_decay=0.01)


class Net(nn.Module):
    """A trunk, and heads of different shapes that a batch may leave out."""

    def __init__(self, dtype=torch.float64):
        super().__init__()
        torch.manual_seed(0)
        self.trunk = nn.Sequential(nn.Linear(12, 30), nn.Tanh(), nn.Linear(30, 20))
        self.heads = nn.ModuleList(nn.Linear(20, outputs) for outputs in (3, 4, 5))
        self.to(dtype)

    def forward(self, *seed, heads=(0, 1, 2)):
        (inputs,) = noise([(4, 12)], *seed, dtype=self.trunk[0].weight.dtype)
        return self.loss(inputs, heads)

    def loss(self, inputs, heads=(0, 1, 2)):
        hidden = self.trunk(inputs)
        return sum((self.heads[head](hidden) - 1).square().mean() for head in heads)


def sparse(name, **options):
    """Settings under which even `Net` is compressed."""
    density = {"density": 0.05} if takes(name, "density") else {}
    tau = {"tau": 0.02} if takes(name, "tau") else {}
    return build(name, **{"min_numel": 50, "bucket_bytes": 2000, **density, **tau, **options})


def train(model, optimizer, loss_at, steps=range(5)):
    for step in steps:
        optimizer.zero_grad()
        loss = loss_at(model, step)
        if torch.is_tensor(loss):
            loss.backward()
        optimizer.step()
    return weights(model)


def weights(model):
    return [parameter.detach().clone() for parameter in model.parameters()]


def own(world):
    return lambda model, step: model(world.rank, step)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-11, atol=1e-13)


def check(world, method, loss_of=None, model=None, make=momentum_sgd, total=None, **options):
    """Trains on the ranks, and in one process on the mean of their losses. Both must end alike."""
    loss_of = loss_of or (lambda model, rank, step: model(rank, step))
    model = model or Net()
    alone = copy.deepcopy(model)

    def mean_loss(model, step):
        return sum(loss_of(model, rank, step) for rank in range(world.size)) / (total or world.size)

    expected = train(alone, make(alone.parameters()), mean_loss)
    optimizer = world.wrap(model, method, make, **options)
    actual = train(model, optimizer, lambda model, step: loss_of(model, world.rank, step))
    assert_close(actual, expected)
    world.assert_agreed(actual)


class Words(nn.Module):
    def __init__(self, is_sparse, tied=False):
        super().__init__()
        torch.manual_seed(0)
        self.early = nn.Linear(6, 6)
        self.table = nn.Embedding(40, 6, sparse=is_sparse)
        self.out = nn.Linear(6, 40, bias=False)
        if tied:
            self.out.weight = self.table.weight
        self.double()

    def forward(self, rank, step):
        hidden = self.early(torch.ones(6, dtype=torch.float64))
        if (rank + step) % 3 != 1:
            hidden = hidden + self.table(torch.tensor([rank, step, 7, 7]))
        # With no use of `out`, the table's hook is the first to fire.
        return (self.out(hidden) if step else hidden).square().mean()


class Dots(nn.ParameterList):
    """Its parameters' gradients are the tensors that it is called with."""

    __call__ = nn.Module.__call__

    def forward(self, directions):
        return sum((p * direction).sum() for p, direction in zip(self, directions))
