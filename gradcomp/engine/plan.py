"""Fuses tensors into buckets."""

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

from gradcomp.engine.handshake import Agreement
from gradcomp.engine.scratch import Scratch
from gradcomp.methods import Method
from gradcomp.protocol import Route
from gradcomp.segments import Layout, Slot

_BUCKET_BYTES = 25 << 20
# With no backward to overlap, more buckets on a GPU only mean more launches.
_WHOLE_ON_GPU = 256 << 20


@dataclass(frozen=True)
class Bucket:
    layout: Layout
    route: Route


class Plan:
    """The buckets that all ranks agreed on, in the order in which backward should fill them."""

    def __init__(self, method: Method, agreed: Agreement, gradual: bool) -> None:
        self.channel = f"gradcomp.{agreed.channel}"  # keeps these collectives apart from any others
        self.nodes, self.overlaps = agreed.nodes, method.overlaps
        self.buckets = _buckets(method, agreed.slots[::-1], gradual)
        self.scratch = Scratch()
        self.bucket_of = {
            name: number
            for number, bucket in enumerate(self.buckets)
            for name in bucket.layout.names
        }


def fuse(tensors: Iterable[tuple[Hashable, int, float]]) -> list[list[int]]:
    """The positions in each bucket, in the order in which the buckets fill.

    Each tensor gives its kind, its bytes, and the most that a bucket may hold with it.
    """
    groups: list[list[int]] = []
    filling: dict[Hashable, tuple[list[int], int]] = {}  # an open bucket and its bytes, by kind
    for position, (kind, nbytes, limit) in enumerate(tensors):
        members, held = filling.get(kind, ([], 0))
        if not members or held + nbytes > limit:
            members, held = [], 0
            groups.append(members)
        members.append(position)
        filling[kind] = members, held + nbytes
    return sorted(groups, key=lambda members: members[-1])


def usual_bucket_bytes(slot: Slot, gradual: bool) -> int:
    return _BUCKET_BYTES if gradual or slot.device.type == "cpu" else _WHOLE_ON_GPU


def _buckets(method: Method, slots: Sequence[Slot], gradual: bool) -> list[Bucket]:
    def limit(slot: Slot) -> float:
        if method.is_inseparable(slot):
            return math.inf
        return method.bucket_bytes or usual_bucket_bytes(slot, gradual)

    routes = list(map(method.route, slots))
    groups = fuse(
        ((route, slot.dtype, slot.device), slot.nbytes, limit(slot))
        for slot, route in zip(slots, routes)
    )
    return [Bucket(Layout([slots[i] for i in members]), routes[members[0]]) for members in groups]
