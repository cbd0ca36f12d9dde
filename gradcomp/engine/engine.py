"""The life of a step: plan it, exchange it, then take it or drop it."""

import contextlib
import copy
import functools
from collections.abc import Callable

from gradcomp import checkpoint
from gradcomp.checkpoint import Saved, Shapes
from gradcomp.engine.adviser import Advised
from gradcomp.engine.handshake import Past, gather_json, shake_hands
from gradcomp.engine.meter import Meter
from gradcomp.engine.plan import Plan
from gradcomp.engine.source import Outcome, Source
from gradcomp.engine.step import Step
from gradcomp.engine.store import Store
from gradcomp.methods import Method
from gradcomp.stats import Stats
from gradcomp.transports import Transport


class Engine:
    """Runs one method for one source of gradients, and holds its state.

    Whatever outdates the plan on one rank (a new tensor, a checkpoint) is announced in that step's
    census. All ranks then drop the step, shake hands and run it again, so none is left waiting.
    """

    def __init__(self, method: Method, source: Source, transport: Transport) -> None:
        self.method, self.source, self.transport = method, source, transport
        self._adviser = method.adviser(source) if isinstance(method, Advised) else None
        self._running = method  # or the one that its adviser has named
        self._connect()
        self._store = Store()
        self._meter = Meter()
        self.steps = 0
        self._shapes: Shapes = {}  # of every tensor seen so far
        self._loaded: Saved | None = None  # a checkpoint, until a handshake succeeds
        self._place = transport.rank, transport.size  # at the last handshake
        self._survivor = False  # whether `_loaded` is this run's own state, not a file's
        self._claims = True  # whether the next handshake looks for one
        self._plan: Plan | None = None
        self._settings = method.settings()
        self._step: Step | None = None
        self._untaken: Outcome | None = None
        method.streams.append(self)

    def ready(self, name: str) -> None:
        """Backward has finished this gradient, so its bucket may be able to leave."""
        if self._adviser is not None:
            self._adviser.notice_gradient(name)
        if self._step is None and self._plan and self._settings == self.method.settings():
            self._step = self._begin(self._plan)
        if self._step is not None:
            self._step.ready(name)

    def finish(self, before_loss: Callable[[], None] = lambda: None) -> Outcome:
        """Completes the exchange. State changes only if `commit` follows.

        It calls `before_loss` before it overwrites the gradients with anything but their mean.
        """

        def complete(step: Step, stale: bool) -> Outcome | None:
            if not self._running.is_exact:
                before_loss()
            return step.finish(stale)

        if self not in self.method.streams:
            self.method.streams.append(self)
        step, self._step = self._step, None
        advice_is_due = self._adviser is not None and self._adviser.notice_exchange()
        outcome = None
        if self._plan is not None:
            stale = (
                self._claims
                or advice_is_due
                or self._settings != self.method.settings()
                or self.source.changed(self._plan.bucket_of.keys())
            )
            outcome = complete(step or self._begin(self._plan), stale)
        if outcome is None:
            outcome = complete(self._begin(self._shake_hands()), stale=False)
        if outcome is None:
            raise RuntimeError("a gradient's shape, type or device is not its parameter's")
        if self._adviser is not None:
            self._adviser.notice_result()
        self._untaken = outcome
        if not outcome.finite:
            self.drop()
        return outcome

    def commit(self, rescale: float = 1.0) -> None:
        """Takes the last exchange, if it was finite, with its new state times `rescale`."""
        if self._untaken is not None:
            self._store.commit(self._untaken.unused, rescale)
            self._untaken = None
            self.steps += 1
            self._meter.totals.steps += 1

    def drop(self) -> None:
        """Forgets the last exchange, if it has not been taken."""
        if self._untaken is not None:
            self._untaken = None
            self._meter.totals.skipped_steps += 1
            self._store.drop()

    def stateful(self) -> set[str]:
        """The tensors whose state the last exchange would change."""
        return self._store.written()

    def close(self) -> None:
        """The method forgets this engine's state and statistics, unless it is used again."""
        if self in self.method.streams:
            self.method.streams.remove(self)

    # For a world whose ranks come and go. The next step shakes hands.

    def copy_state(self) -> Saved | None:
        if self._claims:
            with contextlib.suppress(ValueError):  # the handshake raises it again, on all ranks
                self._adopt({slot.name: tuple(slot.shape) for slot in self.source.slots()})
        return copy.deepcopy(self.snapshot())

    def roll_back(self, saved: Saved | None) -> None:
        """To a result of `copy_state`."""
        self.drop()
        self._loaded, self._store, self.steps = copy.deepcopy(saved), Store(), 0
        self._shapes, self._plan, self._step = {}, None, None
        self._survivor = saved is not None

    def rejoin(self) -> None:
        """The ranks have been connected anew, and all collectives in flight are lost."""
        self.roll_back(self.snapshot())
        self._connect()

    def _connect(self) -> None:
        # What leaves during backward has no fixed order among the program's other collectives.
        self._link = self.transport.private() if self.source.gradual else self.transport

    def _begin(self, plan: Plan) -> Step:
        self.drop()
        self._store.drop()
        return Step(
            self._running, plan, self.steps, self.source, self._link, self._store, self._meter
        )

    def _shake_hands(self) -> Plan:
        self._plan = None
        slots = self.source.slots()
        shapes = {slot.name: tuple(slot.shape) for slot in slots}
        problem, surveyed = None, {}
        try:
            surveyed = self.method.survey(slots)
            self._adopt(shapes)
        except ValueError as error:
            problem = str(error)

        self._settings = self.method.settings()
        settings = {
            "the method": type(self.method).__name__,
            **self._settings,
            "op": "Sum" if self.source.sums else "Average",
        }
        share = functools.partial(gather_json, self._link, meter=self._meter)
        frozen = self.source.frozen()
        past = Past(self.steps, self._loaded, self._survivor)
        agreed = shake_hands(share, settings, surveyed, slots, frozen, past, problem)
        fits = True
        if self._adviser is not None:
            held = self._loaded.choice if self._loaded else None
            self._running, fits = self._adviser.advise(agreed.slots, held, self._link, self._meter)

        pieces = self._loaded.local if self._loaded else self._store.pieces()
        self._store = Store(pieces if agreed.keeps_state and fits else None)
        self._shapes = {**(self._loaded.shapes if self._loaded else self._shapes), **shapes}
        self.steps, self._loaded, self._survivor = agreed.steps, None, False
        self._place = self.transport.rank, self.transport.size
        self._meter.settle()
        self._plan = Plan(self._running, agreed, self.source.gradual)
        return self._plan

    def _adopt(self, shapes: Shapes) -> None:
        """Finds the state for tensors with `shapes`. Raises ValueError if it does not fit them."""
        if self._claims:
            source, transport = self.source, self.transport
            self._loaded = checkpoint.claim(
                self.method.unclaimed, shapes, source.partial, source.fingerprint
            )
            if self._loaded is None and self._shapes:  # it was saved before our first step
                self._loaded = Saved(transport.rank, transport.size, 0, {}, {}, 0, choice="")
            self._claims = False
        known = self._loaded.shapes if self._loaded else self._shapes
        for name in self._loaded.local if self._loaded else self._store.pieces():
            if shapes.get(name, known[name]) != known[name]:
                raise ValueError(
                    f"{name!r} has shape {shapes[name]}, but its state has {known[name]}; "
                    "use a new method for other tensors"
                )

    # What a method asks of its streams.

    def snapshot(self) -> Saved | None:
        if self._claims or self._loaded is not None or not self._shapes:
            return self._loaded
        mark, choice = self.source.fingerprint(), self._adviser.choice if self._adviser else ""
        return Saved(*self._place, self.steps, self._shapes, self._store.pieces(), mark, choice)

    def match(self, unclaimed: list[Saved]) -> None:
        if self._shapes:
            for first in checkpoint.candidates(unclaimed, self._shapes, self.source.partial)[:1]:
                del unclaimed[first]

    def restart(self) -> None:
        self.drop()
        self._loaded, self._claims, self._survivor = None, True, False

    def stats(self) -> Stats:
        return self._meter.read(list(self._shapes), self._store)
