"""`register_ddp_hook`: averages a DDP model's gradients as each backward ends."""

from __future__ import annotations

import functools
import itertools
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import SGD, Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gradcomp.engine import gather_json
from gradcomp.integrations import hooks, reducer, sgd
from gradcomp.integrations.parallel_models import check_not_sharded
from gradcomp.integrations.parameters import parameters_of
from gradcomp.integrations.session import Session
from gradcomp.methods import Dense, Method
from gradcomp.methods.base import check_method
from gradcomp.transports import TorchDistributed

_serials = itertools.count()
_models: weakref.WeakValueDictionary[int, _Model] = weakref.WeakValueDictionary()  # by serial
_lock = threading.RLock()  # autograd has a thread for each device


def register_ddp_hook(
    model: nn.Module, optimizer: Optimizer | Sequence[Optimizer], compression: Method
) -> Registration:
    """Compresses the gradients that DDP averages. All ranks must call it together.

    Args:
        model: A DistributedDataParallel, which may be compiled.
        optimizer: What steps it, or a list if several do. Parameters in none of them go dense.
        compression: A method, such as `gradcomp.PowerSGD()`.
    """
    check_method(compression)
    ddp = unwrap_ddp(model)
    listed = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
    optimizers = list(map(hooks.innermost, listed))
    if not optimizers or not all(
        parameters_of(each) & set(ddp.parameters()) for each in optimizers
    ):
        raise ValueError("the optimizer has none of this model's parameters")
    stand_in = reducer.stand_in_of(ddp)
    bound = stand_in.listener if stand_in else _Model(ddp)
    assert isinstance(bound, _Model)
    return Registration([bound.add(each, compression) for each in optimizers])


def unwrap_ddp(model: Any) -> DistributedDataParallel:
    if isinstance(model, nn.Module):
        check_not_sharded(model.parameters())
    if not isinstance(model, DistributedDataParallel):
        model = getattr(model, "_orig_mod", model)  # of torch.compile
    if not isinstance(model, DistributedDataParallel):
        raise TypeError(f"expected a DistributedDataParallel model, not {type(model).__name__}")
    return model


class Registration:
    """What `register_ddp_hook` returns."""

    def __init__(self, members: Sequence[_Member]) -> None:
        self._members = members

    def remove(self) -> None:
        """On all ranks together: goes back to dense averaging, and forgets the method's state."""
        for member in self._members:
            member.remove()


class _Member:
    """One optimizer's part of a model."""

    def __init__(self, model: _Model, optimizer: Optimizer, method: Method) -> None:
        self._model, self.optimizer = weakref.ref(model), optimizer
        names = model.names
        self.session = Session(
            method,
            model.transport,
            optimizer,
            type(optimizer),
            names,
            only=names.__contains__,
            rewinds=True,
        )
        self._handles = hooks.follow_steps(optimizer, self.session, self._complete)
        if sgd.is_sgd(type(optimizer)):  # fused, it would be handed gradients that are still scaled
            vars(optimizer)["_step_supports_amp_scaling"] = False

    def remove(self) -> None:
        hooks.remove_all(self._handles)
        self.session.close()
        if (model := self._model()) and self in model.members:
            model.members.remove(self)

    def check_is_not_replaced_by(self, other: Optimizer) -> None:
        """Only this optimizer's step keeps what compression has held back."""
        if (
            self.session.is_exchanged
            and not self.session.engine.method.is_exact
            and not any(each is other for each in vars(self.optimizer).values())  # as in ZeRO
            and not parameters_of(other).isdisjoint(self.session.parameters.name_of)
            and hooks.innermost(other) is not self.optimizer
        ):
            raise RuntimeError(
                f"gradcomp compresses these gradients for another optimizer than this "
                f"{type(other).__name__}; call register_ddp_hook again with each new optimizer"
            )

    def _complete(self) -> None:
        """A step exchanges first, if the backward that should have has not."""
        if (model := self._model()) and model.armed and not self.session.is_exchanged:
            model.exchange()


class _Model:
    def __init__(self, ddp: DistributedDataParallel) -> None:
        reducer.replace_reducer(ddp, self)
        self.in_join, self.counts_joined_ranks, self.accumulating = False, True, False
        self.transport: TorchDistributed = TorchDistributed(ddp.process_group)
        self.names: dict[Tensor, str] = {
            parameter: name.replace("_orig_mod.", "")
            for name, parameter in ddp.module.named_parameters()
            if name not in ddp.parameters_to_ignore
        }
        self.members: list[_Member] = []
        self._rest: Session | None = None  # for the parameters that no member has
        self._claimed: set[Tensor] = set()
        self._passes: dict[Tensor, int] = {}
        self._compiled = False  # whether this backward is, and so has to count its gradients
        self._arrived: set[Tensor] = set()
        self.armed = self._queued = self._begun = False
        self._hooks = hooks.GradientHooks(self._count, self._rewind)
        self._hooks.watch(self.names)
        _models[next(_serials)] = self
        _watch_all_optimizers()

    def add(self, optimizer: Optimizer, method: Method) -> _Member:
        """The optimizer takes over from any that has one of its parameters."""
        ours = parameters_of(optimizer) & self.names.keys()
        for member in list(self.members):
            if ours & parameters_of(member.optimizer):
                member.remove()
        self.members.append(_Member(self, optimizer, method))
        return self.members[-1]

    def arm(self) -> None:
        self.armed, self._queued = True, False
        self._hooks.watch(self.names)

    def begin_backward(self) -> None:
        with _lock:
            self.armed = True
            if not self._queued:
                self._queued = True
                hooks.after_backward(_exchange_all)

    def end_backward(self) -> None:
        queued, self._queued = self._queued, False
        if queued and self._begun:  # autograd.grad leaves nothing to average
            self.exchange()

    def exchange(self) -> None:
        self._begin()
        passes, self._passes = self._passes, {}
        self.armed = self._begun = False
        for session in self._sessions():
            ours = session.parameters.listed()
            # A GAN freezes each of its halves in turn. A rank that has joined would not know.
            if self.in_join or any(p.requires_grad or p in passes for p in ours):
                alone = len(ours) == len(self.names)
                session.synchronize(
                    passes if alone else {p: passes[p] for p in ours if p in passes}
                )

    def stand_by(self) -> None:
        self._cover_the_rest()
        self.compare_steps(active=False)
        for session in self._sessions():
            session.stand_by()

    def compare_steps(self, active: bool) -> None:
        """A rank that has joined learns only from the others whether they took their last step."""
        engines = [member.session.engine for member in self.members]
        ranks = gather_json(self.transport, [active, *(engine.steps for engine in engines)])
        actives, *steps = zip(*ranks)
        divisor = len(ranks) if self.counts_joined_ranks else sum(actives) or len(ranks)
        for session in self._sessions():
            session.parameters.gain = len(ranks) / divisor
        for engine, counts in zip(engines, steps):
            if engine.steps < max(counts):
                engine.commit()

    def _rewind(self, _: object) -> None:
        """A backward that adds to the results is averaged, even if it is only a penalty's."""
        if self._passes:  # only the first gradient after an exchange has anything to do
            return
        with _lock:
            rewound = [member.session.rewind() for member in self.members]
            self.armed |= any(rewound) and not self.accumulating
            if self._rest is not None:
                self._rest.rewind()

    def _count(self, parameter: Tensor) -> None:
        with _lock:
            self._passes[parameter] = self._passes.get(parameter, 0) + 1
            if not self.armed:
                return
            if not (self._queued and self._begun):
                self.begin_backward()
                self._begin()
                self._compiled = hooks.is_compiled_backward()
            for member in self.members:
                member.session.ready(parameter)
            if self._rest is not None:
                self._rest.ready(parameter)
            if self._compiled:
                self._arrived.add(parameter)
                if self._has_every_gradient():
                    self.end_backward()

    def _has_every_gradient(self) -> bool:
        return all(p in self._arrived for p in self.names if p.requires_grad)

    def _begin(self) -> None:
        if not self._begun:
            self._begun, self._arrived = True, set()
            self._cover_the_rest()
            if self.in_join:
                self.compare_steps(active=True)

    def _cover_the_rest(self) -> None:
        claimed = self._claimed
        claimed.clear()
        claimed.update(*(parameters_of(member.optimizer) for member in self.members))
        if not any(p.requires_grad and p not in claimed for p in self.names):
            self._rest = None
        elif self._rest is None:
            never_stepped = SGD(list(self.names))
            self._rest = Session(
                Dense(),
                self.transport,
                never_stepped,
                SGD,
                self.names,
                only=lambda p: p not in claimed,
            )

    def _sessions(self) -> list[Session]:
        return [member.session for member in self.members] + ([self._rest] if self._rest else [])


def _exchange_all() -> None:
    """One backward may reach two models in another order on each rank."""
    for model in list(_models.values()):
        model.end_backward()


@functools.cache
def _watch_all_optimizers() -> None:
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def check(optimizer: Optimizer, *_: object) -> None:
        members = [member for model in list(_models.values()) for member in model.members]
        if not any(member.optimizer is optimizer for member in members):
            for member in members:
                member.check_is_not_replaced_by(optimizer)

    register_optimizer_step_pre_hook(check)
