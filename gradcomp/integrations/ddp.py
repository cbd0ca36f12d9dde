"""`register_ddp_hook`: averages a DDP model's gradients as each backward ends."""

from __future__ import annotations

import itertools
import threading
import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import SGD, Optimizer

from gradcomp.engine import gather_json
from gradcomp.integrations import hooks, reducer, sgd
from gradcomp.integrations.parallel_models import check_not_sharded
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
    model = getattr(model, "_orig_mod", model)
    if not isinstance(model, DistributedDataParallel):
        raise TypeError(f"expected a DistributedDataParallel model, not {type(model).__name__}")
    return model


def parameters_of(optimizer: Optimizer) -> set[Tensor]:
    return {parameter for group in optimizer.param_groups for parameter in group["params"]}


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
            rewinds=not method.is_exact,
        )
        self._handles = hooks.follow_steps(optimizer, self.session, self._complete)
        if sgd.is_sgd(type(optimizer)):  # fused, it would be handed gradients that are still scaled
            vars(optimizer)["_step_supports_amp_scaling"] = False

    def remove(self) -> None:
        hooks.remove_all(self._handles)
        self.session.close()
        if (model := self._model()) and self in model.members:
            model.members.remove(self)

    def _complete(self) -> None:
        if (model := self._model()) and model.owed and not self.session.is_exchanged:
            model.exchange()


class _Model:
    def __init__(self, ddp: DistributedDataParallel) -> None:
        self._stand_in = reducer.replace_reducer(ddp, self)
        self.transport = TorchDistributed(ddp.process_group)
        self.names = {
            parameter: name.replace("_orig_mod.", "")
            for name, parameter in ddp.module.named_parameters()
            if name not in ddp.parameters_to_ignore
        }
        self.members: list[_Member] = []
        self._rest: Session | None = None  # for the parameters that no member has
        self._claimed: set[Tensor] = set()
        self._passes: Counter[Tensor] = Counter()
        self._arrived: set[Tensor] = set()  # in the backward that is being averaged
        self._armed = self._queued = self._begun = False
        self._rewound = False  # whether a backward has added to results that awaited their step
        self._hooks = hooks.GradientHooks(self._count, self._rewind)
        self._hooks.watch(self.names)
        _models[next(_serials)] = self

    def add(self, optimizer: Optimizer, method: Method) -> _Member:
        """The optimizer takes over from any that has one of its parameters."""
        ours = parameters_of(optimizer) & self.names.keys()
        for member in list(self.members):
            if ours & parameters_of(member.optimizer):
                member.remove()
        self.members.append(_Member(self, optimizer, method))
        return self.members[-1]

    @property
    def owed(self) -> bool:
        """Whether a step must exchange first, since no backward has done so."""
        return self._armed or self._rewound

    def arm(self) -> None:
        self._armed, self._queued = True, False
        self._hooks.watch(self.names)

    def begin_backward(self) -> None:
        with _lock:
            self._armed = True
            if not self._queued:
                self._queued = True
                reducer.after_backward(_exchange_all)

    def end_backward(self) -> None:
        queued, self._queued = self._queued, False
        if queued and self._begun:  # autograd.grad leaves nothing to average
            self.exchange()

    def exchange(self) -> None:
        self._begin()
        passes, self._passes = self._passes, Counter()
        self._armed = self._begun = self._rewound = False
        for session in self._sessions():
            session.synchronize(
                {p: n for p, n in passes.items() if p in session.parameters.name_of}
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
        divisor = len(ranks) if self._stand_in.counts_joined_ranks else sum(actives) or len(ranks)
        for session in self._sessions():
            session.parameters.gain = len(ranks) / divisor
        for engine, counts in zip(engines, steps):
            if engine.steps < max(counts):
                engine.commit()

    def _rewind(self) -> None:
        with _lock:
            for session in self._sessions() if not self._passes else ():
                self._rewound |= session.rewind()

    def _count(self, parameter: Tensor) -> None:
        with _lock:
            self._passes[parameter] += 1
            if self._armed:
                self.begin_backward()
                self._begin()
                self._arrived.add(parameter)
                for session in self._sessions():
                    session.ready(parameter)
                if reducer.drops_callbacks() and self._has_every_gradient():
                    self.end_backward()

    def _has_every_gradient(self) -> bool:
        return all(p in self._arrived for p in self.names if p.requires_grad)

    def _begin(self) -> None:
        if not self._begun:
            self._begun, self._arrived = True, set()
            self._cover_the_rest()
            if self._stand_in.in_join:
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
