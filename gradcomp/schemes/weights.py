"""An optimizer's parameters, as the buckets that a scheme works on."""

import contextlib
from collections.abc import Container, Iterator, Mapping, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradcomp.checkpoint import Shapes
from gradcomp.engine.intake import Intake
from gradcomp.integrations.loss_scale import LossScale
from gradcomp.integrations.parameters import Parameters
from gradcomp.schemes.holdings import Model
from gradcomp.segments import Layout


class Weights(Parameters):
    def __init__(self, optimizer: Optimizer, names: Mapping[Tensor, str]) -> None:
        super().__init__(
            optimizer, names, LossScale(False), optimizer_class=Optimizer, sums=False, only=None
        )
        self._known: set[Tensor] = set()
        self.plan([])

    def plan(self, layouts: Sequence[Layout]) -> None:
        self.layouts, self.nbytes = layouts, sum(layout.nbytes for layout in layouts)
        self._buckets = [[self.by_name[name] for name in layout.names] for layout in layouts]
        self._planned = {name for layout in layouts for name in layout.names}

    def take_new(self, among: Container[str] | None = None) -> dict[str, Tensor]:
        """Those that no earlier call has given, and which ranks may have initialised apart."""
        listed = ((name, p) for name, p in self.by_name.items() if among is None or name in among)
        new = {name: p for name, p in listed if p not in self._known}
        self._known.update(new.values())
        return new

    def known(self) -> dict[str, Tensor]:
        return {name: p for name, p in self.by_name.items() if p in self._known}

    def shapes(self) -> Shapes:
        return {name: tuple(p.shape) for name, p in self.by_name.items()}

    def latest_shapes(self) -> Shapes:
        """With any groups that were added since the plan."""
        return Weights(self._optimizer, self._given_names).shapes()

    def has_grown(self) -> bool:
        """Whether a parameter has been added or unfrozen since the plan."""
        unplanned = self.by_name.keys() - self._planned
        return self.changed(self._planned) or any(self.by_name[n].requires_grad for n in unplanned)

    def bucket_gradients(self) -> list[tuple[Layout, list[Tensor | None]]]:
        return [(layout, self.gradients(layout.names)) for layout in self.layouts]

    @contextlib.contextmanager
    def opened(self) -> Iterator[Model]:
        """The weights, for kernels to change."""
        intake = Intake()
        model = list(map(intake.take, self.layouts, self._buckets))
        if intake.misfit:
            raise RuntimeError("the model was cast or moved; undo that, and call drain() before it")
        with torch.no_grad():
            yield model
            intake.write_back()
