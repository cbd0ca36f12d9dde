"""The callback that `register_trainer` gives a Lightning Trainer."""

import importlib
import io
from typing import Any

import torch

from gradcomp.engine.flight import to_payload
from gradcomp.engine.handshake import gather_json
from gradcomp.integrations.trainers import Attachment
from gradcomp.transports import TorchDistributed

_KEY = "gradcomp"  # in a checkpoint: a list of every rank's state


def register_lightning(trainer: Any, attachment: Attachment) -> None:
    # Lightning is published as two packages, whose classes do not mix.
    modules = [base.__module__ for base in type(trainer).__mro__]
    older = any(module.startswith("pytorch_lightning.") for module in modules)
    package = "pytorch_lightning" if older else "lightning.pytorch"
    trainer.callbacks.insert(0, _callback(package, attachment))


def _callback(package: str, attachment: Attachment) -> Any:
    base = importlib.import_module(package).Callback
    return type("Compression", (_Hooks, base), {})(package, attachment)


class _Hooks:
    def __init__(self, package: str, attachment: Attachment) -> None:
        self._package, self._attachment = package, attachment
        self._resumed: dict[str, Any] | None = None
        self._optimizers: list[Any] = []

    def __reduce__(self) -> tuple[Any, ...]:  # for ddp_spawn
        return _callback, (self._package, self._attachment)

    def on_load_checkpoint(self, trainer: Any, _: Any, checkpoint: dict[str, Any]) -> None:
        ranks = checkpoint.get(_KEY, ())
        self._resumed = ranks[trainer.global_rank] if trainer.global_rank < len(ranks) else None

    def on_fit_start(self, trainer: Any, _: Any) -> None:
        self._attach(trainer)
        self._load()

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        if trainer.optimizers != self._optimizers:  # the module has set up new ones
            self._attach(trainer)

    def on_train_start(self, *_: Any) -> None:
        self._load()  # some strategies restore callbacks only after the fit has started

    def on_save_checkpoint(self, trainer: Any, _: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.world_size > 1 and torch.distributed.is_initialized():
            checkpoint[_KEY] = _gather_on_rank_0(self._attachment.method.state_dict())

    def _attach(self, trainer: Any) -> None:
        self._optimizers = list(trainer.optimizers)
        self._attachment.attach([trainer.strategy.model], self._optimizers, trainer.world_size)

    def _load(self) -> None:
        resumed, self._resumed = self._resumed, None
        if resumed is not None:
            self._attachment.method.load_state_dict(resumed)


def _gather_on_rank_0(state: dict[str, Any]) -> list[Any]:
    transport, file = TorchDistributed(), io.BytesIO()
    torch.save(state, file)
    payload, nothing = to_payload(file.getvalue()), [0] * transport.size
    sizes = gather_json(transport, len(payload))
    received = sizes if transport.rank == 0 else nothing
    parts = transport.alltoall(payload, [len(payload), *nothing[1:]], received, _KEY).wait()
    files = [io.BytesIO(part.numpy()) for part in parts.split(received) if len(part)]
    return [torch.load(each, weights_only=True) for each in files]
