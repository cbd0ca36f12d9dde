"""Delayed gradient averaging (Zhu et al., 2021)."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future

from torch.optim import Optimizer

from gradcomp import ops
from gradcomp.engine.background import Background
from gradcomp.engine.memory import allocate
from gradcomp.engine.plan import Plan
from gradcomp.engine.scratch import Scratch
from gradcomp.engine.streams import SideStreams
from gradcomp.methods import Dense, Method, arguments
from gradcomp.schemes import holdings, pairing
from gradcomp.schemes.base import NamedParameters, Scheme
from gradcomp.schemes.holdings import Holdings, Model
from gradcomp.segments import Layout
from gradcomp.transports import Transport
from gradcomp.transports.detect import chosen

_ANCHOR, _OWN, _MEAN = "anchor", "own update for step ", "mean update for step "


class DelayedAveraging(Scheme):
    """Ranks keep stepping while their updates are averaged, then swap their own for the mean.

    An update is the change in the weights, so any optimizer and schedule will do. All ranks must
    make it together, and it starts by copying rank 0's parameters to the others.

    Args:
        optimizer: Any torch optimizer. Its state and parameter groups are this one's.
        delay: Steps from sending an update to applying the mean. It should cover an exchange.
        period: Steps that are sent as one update.
        compression: A method for the updates. None sends them whole.
        transport: By default whichever of Horovod, torch.distributed and MPI is running.
        named_parameters: `model.named_parameters()`, for `PerLayer`, statistics and errors.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        delay: int = 20,
        period: int = 5,
        compression: Method | None = None,
        transport: Transport | None = None,
        *,
        named_parameters: NamedParameters = None,
    ) -> None:
        self._delay = arguments.count("delay", delay)
        self._period = arguments.count("period", period, least=1)
        method, transport = Dense() if compression is None else compression, chosen(transport)
        pairing.check_keeps_values(method, type(self).__name__)
        transport.check_threads()
        self._queue: deque[_Update] = deque()
        self._spare: list[_Update] = []
        self._background: Background | None = None
        super().__init__(optimizer, method, transport, named_parameters)

    def _settings(self) -> dict[str, object]:
        return {"delay": self._delay, "period": self._period}

    def _begin(self, plan: Plan, saved: Holdings | None) -> None:
        self._background = Background(self.compression, plan, self._link, self._store, self._meter)
        # The weights less the anchor are what has not been sent yet.
        saved = saved or {_ANCHOR: self._origin()}
        self._held = {_ANCHOR: saved[_ANCHOR]}
        for piece, own in saved.items():
            if piece.startswith(_OWN):
                update = self._new_update(due=int(piece.removeprefix(_OWN)))
                holdings.copy(own, to=update.own)
                holdings.copy(saved[f"{_MEAN}{update.due}"], to=update.mean)

    def _communicate(self, model: Model) -> None:
        if self._steps % self._period == 0:
            self._send(model)
        while self._queue and self._queue[0].due <= self._steps:
            self._apply_oldest(model)

    def _send(self, model: Model) -> None:
        assert self._background is not None
        update = self._new_update(due=self._steps + self._delay)
        for weights, anchor, own, mean in zip(model, self._held[_ANCHOR], update.own, update.mean):
            ops.combine(
                (own, [(1, weights), (-1, anchor)]),
                (mean, [(1, own)]),
                (anchor, [(1, anchor), (1, own)]),  # so what rounding took is sent next time
            )
        number = self._steps // self._period - 1
        update.flight = self._background.start(number, update.mean, update.scratch, update.streams)

    def _apply_oldest(self, model: Model) -> None:
        update = self._queue[0]
        with self._meter.waiting():
            update.wait()
        for weights, anchor, own, mean in zip(model, self._held[_ANCHOR], update.own, update.mean):
            swap = [(1, mean), (-1, own)]
            ops.combine((weights, [*swap, (1, weights)]), (anchor, [*swap, (1, anchor)]))
        self._spare.append(self._queue.popleft())

    def _new_update(self, due: int) -> _Update:
        update = self._spare.pop() if self._spare else _Update(self._weights.layouts)
        update.due = due
        self._queue.append(update)
        return update

    def _settle(self) -> None:
        for update in self._queue:
            update.wait()

    def _apply_all(self, model: Model) -> None:
        while self._queue:
            self._apply_oldest(model)

    def _forget(self) -> None:
        self._queue, self._spare, self._background = deque(), [], None

    def _to_save(self) -> Holdings:
        saved = dict(self._held)
        for update in self._queue:
            saved |= {f"{_OWN}{update.due}": update.own, f"{_MEAN}{update.due}": update.mean}
        return saved

    def _own_bytes(self) -> int:
        updates = len(self._queue) + len(self._spare)
        return super()._own_bytes() + 2 * updates * self._weights.nbytes


class _Update:
    """Room for one period's update, and for its mean. It is used again and again."""

    def __init__(self, layouts: Sequence[Layout]) -> None:
        own, mean = ([allocate(x.numel, x.dtype, x.device) for x in layouts] for _ in range(2))
        self.own, self.mean = (list(map(Layout.views, layouts, side)) for side in (own, mean))
        self.scratch, self.streams = Scratch(), SideStreams(each.device for each in layouts)
        self.due = 0
        self.flight: Future[None] | None = None

    def wait(self) -> None:
        if self.flight is not None:
            self.flight.result()
