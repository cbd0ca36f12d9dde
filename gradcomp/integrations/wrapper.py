"""What the optimizers that wrap the user's own share."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from gradcomp.integrations import hooks, parallel_models


class OptimizerWrapper(Optimizer):
    """Its state and parameter groups are those of `optimizer`, which nothing else may average."""

    def __init__(self, optimizer: Optimizer) -> None:
        inner = hooks.innermost(optimizer)
        parallel_models.check_not_averaged(optimizer, inner)
        self.optimizer, self._inner = optimizer, inner

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)

    def __getattr__(self, name: str) -> Any:
        if "optimizer" not in vars(self):
            raise AttributeError(name)
        return getattr(self.optimizer if hasattr(self.optimizer, name) else self._inner, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("state", "param_groups", "defaults"):
            setattr(self.optimizer, name, value)
        else:
            super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError(f"a {type(self).__name__} holds connections; save its state_dict() instead")


def names_of(named_parameters: Iterable[tuple[str, Tensor]]) -> dict[Tensor, str]:
    names: dict[Tensor, str] = {}
    for pair in named_parameters:
        if not (isinstance(pair, tuple) and len(pair) == 2 and isinstance(pair[0], str)):
            raise TypeError("named_parameters takes pairs, as from model.named_parameters()")
        names.setdefault(pair[1], pair[0])
    for name, count in Counter(names.values()).most_common(1):
        if count > 1:
            raise ValueError(f"named_parameters has {count} tensors named {name!r}")
    return names
