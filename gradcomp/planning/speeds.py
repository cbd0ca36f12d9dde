"""How long each rung's codec takes: measured on this device, or assumed."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from gradcomp.planning.ladder import RUNGS
from gradcomp.planning.rehearsal import rehearse
from gradcomp.segments import Slot

# The most elements that are timed, which bounds the memory that this takes. A GPU needs more to
# be busy for longer than its launches.
_SAMPLE = {"cpu": 4 << 20, "cuda": 16 << 20}
_TINY = torch.Size((96, 96))


class Speed(NamedTuple):
    """In seconds."""

    by_bucket: float
    by_element: float


def assumed_speeds(rungs: Iterable[str], device: torch.device) -> dict[str, Speed]:
    copy = 0.4e-9 if device.type == "cpu" else 0.004e-9  # of an element
    return {name: Speed(2e-4, RUNGS[name].copies * copy) for name in rungs}


def measure_speeds(rungs: Iterable[str], slots: Sequence[Slot], ranks: int) -> dict[str, Speed]:
    """On a sample of `slots` with the largest one's type and device."""
    largest = max(slots, key=lambda slot: slot.numel)
    tiny = replace(largest, name="tiny", shape=_TINY, channels_last=False)
    sample = _sample([slot for slot in slots if slot.numel > tiny.numel], largest)
    sample = sample or [replace(tiny, shape=torch.Size((512, 512)))]
    few, many = _noise([tiny]), _noise(sample)
    speeds = {}
    for name in rungs:
        fixed, whole = (rehearse(RUNGS[name].method(), each, ranks).works for each in (few, many))
        by_bucket = sum(work.codec_seconds for work in fixed)
        seconds = sum(work.codec_seconds for work in whole)
        varying = max(seconds - len(whole) * by_bucket, seconds / 10)
        speeds[name] = Speed(by_bucket, varying / sum(slot.numel for slot in sample))
    return speeds


def _sample(slots: Sequence[Slot], like: Slot) -> list[Slot]:
    """Tensors from all over the model. One that is too large is cut to its first rows."""
    room = _SAMPLE.get(like.device.type, _SAMPLE["cpu"])
    slots = [slot for slot in slots if (slot.dtype, slot.device) == (like.dtype, like.device)]
    most = room // 2
    stride = max(1, sum(min(slot.numel, most) for slot in slots) // room)
    sample = []
    for slot in slots[:: stride | 1]:  # odd, since layers tend to repeat in pairs and fours
        if slot.numel > most:
            row = min(slot.row_length, most)
            slot = replace(slot, shape=torch.Size((most // row, row)), channels_last=False)
        if slot.numel <= room:
            room -= slot.numel
            sample.append(slot)
    return sample


def _noise(slots: Sequence[Slot]) -> dict[str, Tensor]:
    generator = torch.Generator(slots[0].device).manual_seed(0)
    return {slot.name: slot.empty().normal_(generator=generator) for slot in slots}
