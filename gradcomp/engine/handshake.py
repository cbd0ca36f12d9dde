"""Before any payload moves, ranks compare what they are about to do. All reach one verdict."""

import dataclasses
import json
import secrets
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from gradcomp.checkpoint import Saved
from gradcomp.engine.flight import Flight, to_bytes, to_payload
from gradcomp.engine.meter import Meter
from gradcomp.protocol import gather_ragged
from gradcomp.segments import Slot
from gradcomp.transports import Transport
from gradcomp.transports.launcher import node_name


@dataclass(frozen=True)
class Agreement:
    slots: list[Slot]  # those that some rank trains, in rank 0's order and memory format
    steps: int
    keeps_state: bool  # False after a checkpoint that was not every rank's own
    channel: str
    nodes: tuple[int, ...]  # each rank's, numbered in order of their first ranks


@dataclass(frozen=True)
class Past:
    """Where a rank goes on from: what it has `loaded`, or else its own `steps`."""

    steps: int
    loaded: Saved | None
    survivor: bool  # it has outlived a change of ranks, and knows better than a newcomer's file


def shake_hands(
    share: Callable[[object], list[Any]],
    settings: Mapping[str, object],
    surveyed: Mapping[str, object],
    slots: Sequence[Slot],
    frozen: Collection[str],
    past: Past,
    problem: str | None,
) -> Agreement:
    """Raises ValueError on every rank if they differ, or if any has a `problem`."""
    loaded = past.loaded
    mine = {
        "settings": {name: repr(value) for name, value in settings.items()},
        "surveyed": {name: repr(value) for name, value in surveyed.items()},
        "tensors": {slot.name: describe(slot) for slot in slots},
        "channels_last": [slot.name for slot in slots if slot.channels_last],
        "frozen": sorted(frozen),
        "steps": loaded.steps if loaded else past.steps,
        "survivor": past.survivor,
        "node": node_name(),
        "loaded_from": loaded and [loaded.rank, loaded.world_size],
        "problem": problem,
        "channel": secrets.token_hex(4),
    }
    ranks = share(mine)

    for rank, theirs in enumerate(ranks):
        if theirs["problem"]:
            raise ValueError(f"on rank {rank}, {theirs['problem']}")
    for rank, theirs in enumerate(ranks):
        compare(ranks[0]["settings"], theirs["settings"], rank, "{}")
        compare(ranks[0]["tensors"], theirs["tensors"], rank, "tensor {!r}")
        compare(ranks[0]["surveyed"], theirs["surveyed"], rank, "{}")

    by_name = {slot.name: slot for slot in slots}
    untrained = set.intersection(*(set(theirs["frozen"]) for theirs in ranks))
    channels_last = set(ranks[0]["channels_last"])
    agreed = [
        dataclasses.replace(by_name[name], channels_last=name in channels_last)
        for name in ranks[0]["tensors"]
        if name not in untrained
    ]
    nodes: dict[str, int] = {}
    numbers = tuple(nodes.setdefault(theirs["node"], len(nodes)) for theirs in ranks)
    return Agreement(agreed, *_common_past(ranks), ranks[0]["channel"], numbers)


def _common_past(ranks: Sequence[Any]) -> tuple[int, bool]:
    """The step count, and whether each rank's state is its own as of that step."""
    loaders = [theirs for theirs in ranks if theirs["loaded_from"]]
    survivors = [theirs for theirs in ranks if theirs["survivor"]]
    counts = sorted({theirs["steps"] for theirs in loaders or ranks})
    all_own = all(theirs["loaded_from"] == [rank, len(ranks)] for rank, theirs in enumerate(ranks))
    if survivors:  # the first one's weights are copied to all
        return survivors[0]["steps"], all_own and len(counts) == 1 and survivors == ranks
    if loaders and len(counts) > 1:
        raise ValueError(f"ranks loaded checkpoints from different steps: {counts}")
    return counts[-1], all_own or not loaders


def describe(tensor: Slot | Tensor) -> str:
    return f"{tuple(tensor.shape)} of {tensor.dtype} on {tensor.device.type}"


def gather_json(transport: Transport, value: object, meter: Meter | None = None) -> list[Any]:
    """Every rank's `value`. It blocks, so one tag serves all calls."""
    payload = to_payload(zlib.compress(json.dumps(value).encode()))
    flight = Flight(gather_ragged(payload), transport, "gradcomp.handshake", meter or Meter())
    try:
        return [json.loads(zlib.decompress(to_bytes(theirs))) for theirs in flight.complete()]
    except zlib.error as error:
        raise RuntimeError("a handshake arrived damaged") from error


def compare(first: dict[str, str], other: dict[str, str], rank: int, label: str) -> None:
    for key in {**first, **other}:
        if first.get(key) != other.get(key):
            raise ValueError(
                f"ranks differ: {label.format(key)} is {first.get(key, 'missing')} on rank 0, "
                f"but {other.get(key, 'missing')} on rank {rank}"
            )
