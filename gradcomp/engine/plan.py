"""Fuses tensors into buckets."""

from collections.abc import Sequence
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
        self.buckets = _fuse(method, agreed.slots[::-1], gradual)
        self.scratch = Scratch()
        self.bucket_of = {
            name: number
            for number, bucket in enumerate(self.buckets)
            for name in bucket.layout.names
        }


def _fuse(method: Method, slots: Sequence[Slot], gradual: bool) -> list[Bucket]:
    groups: list[tuple[Route, list[int]]] = []
    filling: dict[object, tuple[list[int], int]] = {}  # an open bucket and its bytes, by kind
    for position, slot in enumerate(slots):
        route = method.route(slot)
        kind, nbytes = (route, slot.dtype, slot.device), slot.numel * slot.dtype.itemsize
        members, held = filling.get(kind, ([], 0))
        usual = _BUCKET_BYTES if gradual or slot.device.type == "cpu" else _WHOLE_ON_GPU
        is_full = held + nbytes > (method.bucket_bytes or usual) and not method.is_inseparable(slot)
        if not members or is_full:
            members, held = [], 0
            groups.append((route, members))
        members.append(position)
        filling[kind] = members, held + nbytes
    groups.sort(key=lambda group: group[1][-1])
    return [Bucket(Layout([slots[i] for i in members]), route) for route, members in groups]
