"""Loads the user's model, and times a step of it with no communication."""

import functools
import pkgutil
import runpy
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, AdamW, Optimizer
from torch.utils._pytree import tree_leaves, tree_map_only

from gradcomp.cli import CommandError
from gradcomp.planning.stopwatch import Stopwatch
from gradcomp.planning.timeline import Pace
from gradcomp.segments import Slot

_FEWEST_STEPS, _MOST_STEPS, _ENOUGH_SECONDS = 5, 50, 1.0


@dataclass(frozen=True)
class Workload:
    slots: list[Slot]
    gradients: dict[str, Tensor]
    optimizer: Optimizer
    pace: Pace | None  # None if there were no inputs to run the model on


def load(
    spec: str, shape: Sequence[int] | None, optimizer_name: str | None, device: torch.device
) -> Workload:
    model, inputs, optimizer = _parts(spec, _make(spec))
    parameters = list(model.to(device).parameters())
    if shape is not None and parameters:
        inputs = torch.randn(*shape, dtype=parameters[0].dtype)
    inputs = tree_map_only(Tensor, lambda tensor: tensor.to(device), inputs)
    if any(map(nn.parameter.is_lazy, parameters)):
        if inputs is None:
            raise CommandError(f"{spec} has lazy modules, which need --input to take their shapes")
        _loss(model, inputs)

    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    if not any(parameter.numel() for parameter in trained.values()):
        raise CommandError(f"{spec} has no trainable parameters")
    if optimizer_name == "adam":
        optimizer = AdamW(trained.values())
    elif optimizer_name or optimizer is None:
        optimizer = SGD(trained.values(), momentum=0.9)
    pace = None if inputs is None else _time(model, inputs, optimizer, trained)
    try:
        slots = [Slot.of(name, parameter) for name, parameter in trained.items()]
    except (TypeError, ValueError) as error:
        raise CommandError(str(error)) from error
    gradients = {
        name: 1e-3 * torch.randn_like(p.detach()) if p.grad is None else p.grad.to_dense()
        for name, p in trained.items()
    }
    return Workload(slots, gradients, optimizer, pace)


def _make(spec: str) -> object:
    place, _, name = spec.rpartition(":")
    if not (place and name):
        raise CommandError(f"name the model as module:factory or file.py:factory, not {spec!r}")
    try:
        if place.endswith(".py"):
            sys.path.insert(0, str(Path(place).resolve().parent))  # as if Python ran it
            factory = runpy.run_path(place)[name]
        else:
            factory = pkgutil.resolve_name(spec)
    except (ImportError, AttributeError, KeyError, ValueError) as error:
        raise CommandError(f"cannot load {spec}: {type(error).__name__}: {error}") from error
    if isinstance(factory, nn.Module) or not callable(factory):
        return factory
    try:
        return factory()
    except TypeError as error:
        raise CommandError(f"{spec} is called with no arguments, and failed: {error}") from error


def _parts(spec: str, made: object) -> tuple[nn.Module, Any, Optimizer | None]:
    model, *rest = made if isinstance(made, tuple | list) and made else [made]
    inputs = [each for each in rest if not isinstance(each, Optimizer)]
    if not isinstance(model, nn.Module) or len(inputs) > 1:
        raise CommandError(
            f"{spec} must give a model, (model, inputs) or (model, inputs, optimizer), with "
            f"several inputs in a tuple or dict; it gave {type(made).__name__}"
        )
    optimizer = next((each for each in rest if isinstance(each, Optimizer)), None)
    return model, next(iter(inputs), None), optimizer


def _time(
    model: nn.Module, inputs: Any, optimizer: Optimizer, trained: Mapping[str, nn.Parameter]
) -> Pace:
    watch, device = Stopwatch(), next(iter(trained.values())).device
    for name, parameter in trained.items():
        parameter.register_post_accumulate_grad_hook(functools.partial(watch.notice, name))
    for group in optimizer.param_groups:  # the loss is made up, and would lead anywhere
        group["lr"] = 0.0
    while not _is_enough(watch.laps):
        optimizer.zero_grad()
        _loss(model, inputs).backward()
        watch.stop(device)
        watch.start()
        try:
            optimizer.step(lambda: 0.0)
        except RuntimeError as error:
            raise CommandError(f"the optimizer could not take a step: {error}") from error
    return watch.pace


def _is_enough(laps: Sequence[Pace]) -> bool:
    is_long = sum(lap.step for lap in laps) >= _ENOUGH_SECONDS
    return len(laps) >= (_FEWEST_STEPS if is_long else _MOST_STEPS)


def _loss(model: nn.Module, inputs: Any) -> Tensor:
    try:
        if isinstance(inputs, Mapping):
            output = model(**inputs)
        else:
            output = model(*inputs) if isinstance(inputs, tuple | list) else model(inputs)
    except (RuntimeError, TypeError, ValueError) as error:
        raise CommandError(f"the model could not run on its input: {error}") from error
    if is_dataclass(output):
        output = {field.name: getattr(output, field.name) for field in fields(output)}
    if isinstance(output, Mapping) and output.get("loss") is not None:
        output = output["loss"]
    ends = [each for each in tree_leaves(output) if isinstance(each, Tensor) and each.requires_grad]
    if not ends:
        raise CommandError("the model's output holds no tensor that depends on its parameters")
    return torch.stack([end.float().square().mean() for end in ends]).sum()
