"""`register_trainer`, for Hugging Face's Trainer, Accelerate and Lightning."""

import gc
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from gradcomp.integrations.ddp import Registration, register_ddp_hook, unwrap_ddp
from gradcomp.integrations.parallel_models import ddp_models_with
from gradcomp.integrations.parameters import parameters_of
from gradcomp.methods import Method, PowerSGD
from gradcomp.methods.base import check_method


def register_trainer(trainer: Any, compression: Method | None = None) -> Method:
    """Compresses a trainer's DDP gradients, and keeps each rank's state in its checkpoints.

    Args:
        trainer: A transformers or Lightning `Trainer`, or an `Accelerator` that has prepared its
            models and optimizers.
        compression: By default `PowerSGD(rank=32)`, which keeps closest to dense under AdamW.

    Returns:
        The method, for its statistics.
    """
    compression = PowerSGD(rank=32) if compression is None else compression
    check_method(compression)
    kinds = {(base.__module__.split(".")[0], base.__name__) for base in type(trainer).__mro__}
    if getattr(trainer, "_gradcomp", None):
        raise ValueError(f"this trainer already compresses, with {trainer._gradcomp}")
    if ("transformers", "Trainer") in kinds:
        _register_transformers(trainer, Attachment(compression))
    elif ("accelerate", "Accelerator") in kinds:
        _register_accelerate(trainer, Attachment(compression))
    elif kinds & {("lightning", "Trainer"), ("pytorch_lightning", "Trainer")}:
        from gradcomp.integrations.lightning import register_lightning

        register_lightning(trainer, Attachment(compression))
    else:
        raise TypeError(
            "expected a transformers Trainer, an Accelerator or a Lightning Trainer, "
            f"not {type(trainer).__name__}"
        )
    trainer._gradcomp = type(compression).__name__
    return compression


class Attachment:
    """A method, through a trainer's runs."""

    def __init__(self, method: Method) -> None:
        self.method = method
        self._registrations: list[Registration] = []

    def attach(self, models: list[Any], optimizers: list[Any], ranks: int) -> None:
        """Takes the place of an earlier run. One rank has nothing to send."""
        while self._registrations:
            self._registrations.pop().remove()
        self._registrations = list(self._register(models, optimizers)) if ranks > 1 else []

    def _register(self, models: list[Any], optimizers: list[Any]) -> Iterator[Registration]:
        for model in models:
            trained = {parameter for parameter in model.parameters() if parameter.requires_grad}
            if theirs := [each for each in optimizers if trained & parameters_of(each)]:
                yield register_ddp_hook(model, theirs, self.method)
            elif trained and len(models) == 1:
                unwrap_ddp(model)
                raise ValueError("no optimizer of this trainer has its model's parameters")

    def save(self, folder: str | os.PathLike[str]) -> None:
        path = _path(folder)
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(self.method.state_dict(), path)

    def load(self, folder: str | os.PathLike[str]) -> None:
        """A rank has no file after a run with fewer ranks, or with no compression."""
        if _path(folder).exists():
            self.method.load_state_dict(torch.load(_path(folder), weights_only=True))


def _path(folder: str | os.PathLike[str]) -> Path:
    return Path(folder, f"gradcomp_{dist.get_rank() if dist.is_initialized() else 0}.pt")


def _register_transformers(trainer: Any, attachment: Attachment) -> None:
    """A callback is not told where a run resumes from, and saves after old checkpoints are gone."""
    from transformers import TrainerCallback

    save, load = trainer._save_optimizer_and_scheduler, trainer._load_optimizer_and_scheduler
    resumed_from: list[str] = []

    def save_both(folder: str) -> None:
        save(folder)
        attachment.save(folder)

    def load_both(folder: str | None) -> None:
        load(folder)
        resumed_from[:] = [] if folder is None else [folder]

    class Compression(TrainerCallback):  # type: ignore[misc]
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            ranks = trainer.args.world_size
            attachment.attach([trainer.model_wrapped], [trainer.optimizer], ranks)
            if resumed_from:
                attachment.load(resumed_from.pop())

    trainer._save_optimizer_and_scheduler = save_both
    trainer._load_optimizer_and_scheduler = load_both
    trainer.add_callback(Compression())


def _register_accelerate(accelerator: Any, attachment: Attachment) -> None:
    if not (accelerator._models and accelerator._optimizers):
        raise ValueError("call accelerator.prepare() on the model and the optimizer first")
    gc.collect()
    # It keeps each model as it was before DDP wrapped it.
    models = [[*ddp_models_with(set(each.parameters())), each][0] for each in accelerator._models]
    attachment.attach(models, accelerator._optimizers, accelerator.num_processes)
    accelerator.register_save_state_pre_hook(lambda _, __, folder: attachment.save(folder))
    accelerator.register_load_state_pre_hook(lambda _, folder: attachment.load(folder))
