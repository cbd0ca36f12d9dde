"""The format of `state_dict()`: plain containers and tensors, which load with weights_only."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

FORMAT = 1

Shapes = dict[str, tuple[int, ...]]
Pieces = dict[str, dict[str, Tensor]]  # by tensor name, then by piece, such as "residual"


@dataclass(frozen=True)
class Saved:
    """One rank's state for one optimizer, or for one use of `average_`."""

    rank: int
    world_size: int
    steps: int = 0
    shapes: Shapes = field(default_factory=dict)
    local: Pieces = field(default_factory=dict)

    def conflict(self, shapes: Shapes, partial: bool) -> str | None:
        """Why this is not the state of tensors with `shapes`, which if `partial` are only some."""
        for name, shape in self.shapes.items():
            if name in shapes and shapes[name] != shape:
                return f"{name!r} has shape {shape} in the checkpoint, but {shapes[name]} here"
            if name not in shapes and not (partial and shapes.keys() & self.shapes.keys()):
                return f"the checkpoint has {name!r}, which is not among the tensors here"
        return None


def claim(unclaimed: list[Saved], shapes: Shapes, partial: bool) -> Saved | None:
    """Takes the entry for tensors with `shapes` out of `unclaimed`, or None if it has run out."""
    if not unclaimed:
        return None
    exact = [i for i, saved in enumerate(unclaimed) if saved.shapes == shapes]
    fitting = exact or [i for i, s in enumerate(unclaimed) if not s.conflict(shapes, partial)]
    if not fitting:
        raise ValueError(unclaimed[0].conflict(shapes, partial))
    return unclaimed.pop(fitting[0])


def dump(method: str, streams: Sequence[Saved]) -> dict[str, Any]:
    """A copy that later steps leave alone."""
    return {
        "format": FORMAT,
        "method": method,
        "streams": [
            {**vars(saved), "shapes": dict(saved.shapes), "local": _clone(saved.local)}
            for saved in streams
        ],
    }


def parse(method: str, state: object) -> list[Saved]:
    """A checked copy of what `dump` wrote. Raises ValueError on anything else."""
    if not isinstance(state, Mapping) or type(state.get("format")) is not int:
        raise ValueError("this is not a gradcomp checkpoint: it has no format version")
    if state["format"] != FORMAT:
        raise ValueError(
            f"the checkpoint has format {state['format']}, and this gradcomp reads {FORMAT}"
        )
    if (saved_by := _field(state, "method", str)) != method:
        raise ValueError(f"the checkpoint was saved by {saved_by!r}, not by {method!r}")
    return [_parse_stream(stream) for stream in _field(state, "streams", (list, tuple))]


def _parse_stream(stream: object) -> Saved:
    rank, size, steps = (_field(stream, key, int) for key in ("rank", "world_size", "steps"))
    _require(0 <= rank < size and steps >= 0, f"rank {rank} of {size} at step {steps}")
    shapes: Shapes = {}
    for name in _field(stream, "shapes", Mapping):
        shapes[name] = tuple(_field(_field(stream, "shapes", Mapping), name, (list, tuple)))
        _require(
            isinstance(name, str) and all(type(n) is int for n in shapes[name]),
            f"the shape of {name!r}",
        )
    local = _field(stream, "local", Mapping)
    _require(local.keys() == shapes.keys(), "its state and its shapes name different tensors")
    for name in local:
        for piece, tensor in _field(local, name, Mapping).items():
            what = f"the {piece!r} of {name!r}"
            _require(
                isinstance(tensor, Tensor)
                and tensor.layout is torch.strided
                and tensor.dtype in (torch.float32, torch.float64),
                f"{what} is not a float32 or float64 tensor",
            )
            _require(tensor.shape == shapes[name], f"{what} has shape {tuple(tensor.shape)}")
            _require(bool(tensor.isfinite().all()), f"{what} is not finite")
    return Saved(rank, size, steps, shapes, _clone(local))


def _field(mapping: object, key: str, kind: type | tuple[type, ...]) -> Any:
    value = mapping.get(key) if isinstance(mapping, Mapping) else None
    _require(isinstance(value, kind), f"{key!r} is missing or of the wrong type")
    return value


def _require(condition: bool, fault: str) -> None:
    if not condition:
        raise ValueError(f"the checkpoint is damaged: {fault}")


def _clone(local: Pieces) -> Pieces:
    return {
        name: {piece: tensor.detach().clone() for piece, tensor in pieces.items()}
        for name, pieces in local.items()
    }
