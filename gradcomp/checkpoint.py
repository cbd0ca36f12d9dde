"""The format of `state_dict()`: plain containers and tensors, which load with weights_only."""

from __future__ import annotations

import ctypes
import json
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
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
    steps: int
    shapes: Shapes
    local: Pieces
    fingerprint: int
    choice: str  # what an adviser has decided, if anything

    def conflict(self, shapes: Shapes, partial: bool) -> str | None:
        """Why this is not the state of tensors with `shapes`, which if `partial` are only some."""
        for name, shape in self.shapes.items():
            if name in shapes and shapes[name] != shape:
                return f"{name!r} has shape {shape} in the checkpoint, but {shapes[name]} here"
            if name not in shapes and not (partial and shapes.keys() & self.shapes.keys()):
                return f"the checkpoint has {name!r}, which is not among the tensors here"
        return None


def candidates(unclaimed: Sequence[Saved], shapes: Shapes, partial: bool) -> list[int]:
    """Which entries fit tensors with `shapes`. Raises ValueError if there are some, and none do."""
    exact = [i for i, saved in enumerate(unclaimed) if saved.shapes == shapes]
    fitting = exact or [i for i, s in enumerate(unclaimed) if not s.conflict(shapes, partial)]
    if unclaimed and not fitting:
        raise ValueError(unclaimed[0].conflict(shapes, partial))
    return fitting


def claim(
    unclaimed: list[Saved], shapes: Shapes, partial: bool, fingerprint: Callable[[], int]
) -> Saved | None:
    """Takes the entry for tensors with `shapes` out of `unclaimed`, or None if it has run out."""
    fitting = candidates(unclaimed, shapes, partial)
    if len(fitting) > 1:
        ours = fingerprint()
        fitting = [i for i in fitting if unclaimed[i].fingerprint == ours]
        if len(fitting) != 1:
            raise ValueError(
                "the checkpoint has several optimizers with these names and shapes, and the "
                "weights do not show which this is; load the weights that were saved with it, "
                "or give each optimizer a method of its own"
            )
    return unclaimed.pop(fitting[0]) if fitting else None


def dump(method: str, streams: Sequence[Saved]) -> dict[str, Any]:
    """A copy that later steps leave alone."""
    copies = [_copy(saved) for saved in streams]
    listed = [vars(saved) for saved in copies]
    return {"format": FORMAT, "method": method, "streams": listed, "checksum": _checksum(copies)}


def parse(method: str, state: object) -> list[Saved]:
    """A checked copy of what `dump` wrote. Raises ValueError on anything else."""
    if not isinstance(state, Mapping) or type(state.get("format")) is not int:
        raise ValueError("this is not a gradcomp checkpoint: it has no format version")
    if state["format"] != FORMAT:
        raise ValueError(
            f"the checkpoint has format {state['format']}, and this gradcomp reads {FORMAT}"
        )
    try:
        saved_by, recorded = str(state["method"]), state["checksum"]
        streams = [_copy(Saved(**fields)) for fields in state["streams"]]
        intact = type(recorded) is int and recorded == _checksum(streams)
    except (AttributeError, KeyError, RuntimeError, TypeError) as error:
        raise ValueError(f"the checkpoint is damaged: {error!r}") from error
    if saved_by != method:
        raise ValueError(f"the checkpoint was saved by {saved_by!r}, not by {method!r}")
    if not intact:
        raise ValueError("the checkpoint is damaged: its contents do not match its checksum")
    return streams


def _copy(saved: Saved) -> Saved:
    """With each tensor contiguous and on the CPU."""
    form = torch.contiguous_format
    local = {
        name: {
            piece: tensor.detach().to("cpu", copy=True, memory_format=form)
            for piece, tensor in pieces.items()
        }
        for name, pieces in saved.local.items()
    }
    shapes = {name: tuple(shape) for name, shape in saved.shapes.items()}
    return replace(saved, shapes=shapes, local=local)


def _checksum(streams: Sequence[Saved]) -> int:
    """A CRC-32 of every field, for tensors as `_copy` leaves them."""
    crc = 0
    for saved in streams:
        header = {**vars(saved), "local": sorted(saved.local)}
        crc = zlib.crc32(json.dumps(header, sort_keys=True).encode(), crc)
        for name in sorted(saved.local):
            for piece, tensor in sorted(saved.local[name].items()):
                label = [name, piece, str(tensor.dtype), list(tensor.shape)]
                crc = zlib.crc32(json.dumps(label).encode(), crc)
                crc = crc_of(tensor, crc)
    return crc


def crc_of(tensor: Tensor, crc: int = 0) -> int:
    """A CRC-32 of its elements in their logical order, which goes on from `crc`."""
    tensor = tensor.detach().cpu().contiguous()
    if not tensor.nbytes:
        return crc
    return zlib.crc32((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()), crc)
