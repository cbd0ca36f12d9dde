"""Counts bytes and time as steps run."""

import dataclasses
import operator
from collections import Counter
from collections.abc import Sequence

from gradcomp.protocol import Round
from gradcomp.segments import Layout
from gradcomp.stats import LayerStats, Stats


class Meter:
    """Per-layer counts are kept by bucket, which is cheaper, and spread out when asked for."""

    def __init__(self) -> None:
        self.totals = Stats()
        self._exchanges: Counter[Layout] = Counter()
        self._by_size: Counter[Layout] = Counter()  # payload bytes to share out by size
        self._by_tensor: dict[Layout, Sequence[float]] = {}

    def sent(self, wire_bytes: int) -> None:
        self.totals.collectives += 1
        self.totals.wire_bytes += wire_bytes

    def charge(self, layout: Layout, request: Round) -> None:
        if request.relayed:
            return
        self.totals.payload_bytes += request.payload.nbytes
        if request.shares is None:
            self._by_size[layout] += request.payload.nbytes
        else:
            before = self._by_tensor.get(layout) or [0] * len(layout)
            self._by_tensor[layout] = list(map(operator.add, before, request.shares))

    def averaged(self, layout: Layout, dense_wire_bytes: int) -> None:
        self._exchanges[layout] += 1
        self.totals.gradient_bytes += layout.nbytes
        self.totals.dense_wire_bytes += dense_wire_bytes

    def settle(self) -> None:
        """Moves the buckets' counts to their layers, and lets go of the buckets."""
        for layout, exchanges in self._exchanges.items():
            shares = self._by_tensor.get(layout) or [0] * len(layout)
            bytes_each = self._by_size[layout] / max(1, layout.numel)
            for name, size, share in zip(layout.names, layout.sizes, shares):
                layer = self.totals.layers.setdefault(name, LayerStats())
                layer.gradient_bytes += exchanges * size * layout.dtype.itemsize
                layer.payload_bytes += round(share + bytes_each * size)
        for counts in (self._exchanges, self._by_size, self._by_tensor):
            counts.clear()

    def read(self, order: Sequence[str]) -> Stats:
        """A copy of the totals, with the layers in `order`."""
        self.settle()
        layers = self.totals.layers
        return dataclasses.replace(
            self.totals,
            layers={name: dataclasses.replace(layers[name]) for name in order if name in layers},
        )
