"""Counts bytes and time as steps run."""

import dataclasses
import math
import operator
import threading
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

from gradcomp.engine.store import Store
from gradcomp.protocol import Round
from gradcomp.segments import Layout
from gradcomp.stats import LayerStats, Stats
from gradcomp.transports.base import this_thread


class Meter:
    """Per-layer counts are kept by bucket, which is cheaper, and spread out when asked for."""

    def __init__(self) -> None:
        self.totals = Stats()
        self._exchanges: Counter[Layout] = Counter()
        self._by_size: Counter[Layout] = Counter()  # payload bytes to share out by size
        self._by_tensor: dict[Layout, Sequence[float]] = {}
        self._lock = threading.Lock()  # exchanges may run on threads of their own

    def coding(self) -> AbstractContextManager[None]:
        return _Timer(self, "codec_seconds")

    def waiting(self) -> AbstractContextManager[None]:
        """It counts only where it holds training up."""
        return nullcontext() if this_thread.is_beside_training else _Timer(self, "wait_seconds")

    def add_time(self, total: str, seconds: float) -> None:
        with self._lock:
            vars(self.totals)[total] += seconds

    def sent(self, wire_bytes: int) -> None:
        self.totals.collectives += 1
        self.totals.wire_bytes += wire_bytes

    def charge(self, layout: Layout, request: Round) -> None:
        if request.relayed:
            return
        with self._lock:
            self.totals.payload_bytes += request.payload.nbytes
            if request.shares is None:
                self._by_size[layout] += request.payload.nbytes
            else:
                before = self._by_tensor.get(layout) or [0] * len(layout)
                self._by_tensor[layout] = list(map(operator.add, before, request.shares))

    def averaged(self, layout: Layout, dense_wire_bytes: int = 0) -> None:
        with self._lock:
            self._exchanges[layout] += 1
            self.totals.gradient_bytes += layout.nbytes
            self.totals.dense_wire_bytes += dense_wire_bytes

    def settle(self) -> None:
        """Moves the buckets' counts to their layers, and lets go of the buckets."""
        with self._lock:
            for layout in {**self._exchanges, **self._by_size, **self._by_tensor}:
                shares = self._by_tensor.get(layout) or [0] * len(layout)
                bytes_each = self._by_size[layout] / max(1, layout.numel)
                for name, size, share in zip(layout.names, layout.sizes, shares):
                    layer = self.totals.layers.setdefault(name, LayerStats())
                    layer.gradient_bytes += self._exchanges[layout] * size * layout.dtype.itemsize
                    layer.payload_bytes += round(share + bytes_each * size)
            for counts in (self._exchanges, self._by_size, self._by_tensor):
                counts.clear()

    def read(self, order: Sequence[str], store: Store) -> Stats:
        """A copy of the totals, with the layers in `order`, and what `store` holds now."""
        self.settle()
        counted, squares = self.totals.layers, store.residual_squares()
        layers = {
            name: dataclasses.replace(counted[name], residual_norm=math.sqrt(squares.get(name, 0)))
            for name in order
            if name in counted
        }
        norm = math.sqrt(sum(squares.values()))
        return dataclasses.replace(
            self.totals, layers=layers, residual_norm=norm, state_bytes=store.nbytes()
        )


@dataclasses.dataclass(slots=True)
class _Timer:
    meter: Meter
    total: str
    start: float = 0.0

    def __enter__(self) -> None:
        self.start = time.perf_counter()

    def __exit__(self, *_: object) -> None:
        self.meter.add_time(self.total, time.perf_counter() - self.start)
