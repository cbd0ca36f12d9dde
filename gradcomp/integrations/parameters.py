"""An optimizer's parameters, as a source of gradients."""

import zlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from torch import Tensor
from torch.optim import Optimizer

from gradcomp.integrations import sgd
from gradcomp.integrations.loss_scale import LossScale
from gradcomp.protocol import Momentum
from gradcomp.segments import DTYPES, Slot


def parameters_of(optimizer: object) -> set[Tensor]:
    """Empty for an object with no parameter groups."""
    return {p for group in getattr(optimizer, "param_groups", ()) for p in group["params"]}


class Parameters:
    gain = 1.0
    partial = False
    gradual = True
    keeps_copy = False

    def __init__(
        self,
        optimizer: Optimizer,
        names: Mapping[Tensor, str],
        scale: LossScale,
        optimizer_class: type[Optimizer],
        sums: bool,
        only: Callable[[Tensor], bool] | None,
    ) -> None:
        self.sums, self._only = sums, only
        self.outdated = False  # set when a bucket has left with a gradient that changed afterwards
        self.assumed_scale: float | None = None  # the loss scale that the last exchange took out
        self._optimizer, self._given_names = optimizer, names
        self.optimizer_class: type[Optimizer] | None = optimizer_class
        self._scale, self._is_sgd = scale, sgd.is_sgd(optimizer_class)
        self._list()

    def slots(self) -> list[Slot]:
        self._list()
        return [Slot.of(name, parameter) for name, parameter in self.by_name.items()]

    def listed(self) -> list[Tensor]:
        """Those that the next exchange will cover, even if it has to shake hands first."""
        return [parameter for group in self._groups() for parameter in group]

    def frozen(self) -> Collection[str]:
        return [name for name, p in self.by_name.items() if not p.requires_grad and p.grad is None]

    def changed(self, planned: Collection[str]) -> bool:
        if self.outdated or self._identities() != self._listed:
            return True
        return len(planned) < len(self.by_name) and any(
            p.grad is not None for name, p in self.by_name.items() if name not in planned
        )

    def gradients(self, names: Sequence[str]) -> list[Tensor | None]:
        return [self.by_name[name].grad if name in self.by_name else None for name in names]

    def momentum(self, names: Sequence[str]) -> Sequence[Momentum]:
        optimizer, groups = self._optimizer, self._optimizer.param_groups
        if not self._is_sgd:
            return [Momentum()] * len(names)
        last = len(groups) - 1  # if a group has been removed, the step is run again
        return [
            sgd.momentum_of(optimizer, groups[min(self._group_of[name], last)], self.by_name[name])
            for name in names
        ]

    def loss_scale(self) -> float:
        self.assumed_scale = self._scale.current()
        return self.assumed_scale

    def fingerprint(self) -> int:
        heads = [p.detach().flatten()[:64].tolist() for p in self.by_name.values()]
        return zlib.crc32(repr(heads).encode())

    def _list(self) -> None:
        self.name_of: dict[Tensor, str] = {}
        self._group_of: dict[str, int] = {}
        for i, group in enumerate(self._optimizer.param_groups):
            for j, parameter in enumerate(group["params"]):
                if parameter.dtype not in DTYPES and not parameter.requires_grad:
                    continue  # such as quantized base weights
                if self._only is not None and not self._only(parameter):
                    continue
                name = self._given_names.get(parameter, f"param_groups.{i}.{j}")
                self._group_of[self.name_of.setdefault(parameter, name)] = i
        self.by_name = {name: parameter for parameter, name in self.name_of.items()}
        self._listed = self._identities()

    def _identities(self) -> list[list[int]]:
        return [list(map(id, group)) for group in self._groups()]

    def _groups(self) -> list[Iterable[Tensor]]:
        groups = [group["params"] for group in self._optimizer.param_groups]
        return [filter(self._only, group) for group in groups] if self._only else groups
