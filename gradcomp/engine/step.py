"""One step's exchange of all buckets, in an order that is the same on every rank."""

import functools
from collections.abc import Iterator

from gradcomp.engine.context import Contexts
from gradcomp.engine.flight import Flight, ring_bytes
from gradcomp.engine.intake import Census, Intake
from gradcomp.engine.meter import Meter
from gradcomp.engine.plan import Bucket, Plan
from gradcomp.engine.source import Outcome, Source
from gradcomp.engine.store import Store
from gradcomp.engine.streams import Streams
from gradcomp.methods import Method
from gradcomp.protocol import NON_FINITE, Context
from gradcomp.transports import Transport


class Step:
    """Buckets start in the plan's order, and each start is followed by the next round of every
    earlier bucket that has announced one. That order never depends on timing: during backward the
    step goes as far along it as it can without waiting, and `finish` waits for the rest.
    """

    def __init__(
        self,
        method: Method,
        plan: Plan,
        number: int,
        source: Source,
        transport: Transport,
        store: Store,
        meter: Meter,
    ) -> None:
        self._method, self._plan = method, plan
        self._source, self._transport, self._meter = source, transport, meter
        self._intake = Intake()
        self._streams = Streams(bucket.layout.device for bucket in plan.buckets)
        self._loss_scale = functools.cache(source.loss_scale)
        self._plain = Contexts(plan, number, transport, store, plan.scratch)
        self._contexts: list[Context] = []
        self._flights: list[Flight[None]] = []
        self._awaited: list[set[str]] | None = None  # by bucket, the gradients yet to come
        self._schedule = self._issue_in_order()

    def ready(self, name: str) -> None:
        """Backward has finished this gradient."""
        self._streams.join()
        if self._awaited is None:
            frozen = set(self._source.frozen())
            self._awaited = [set(bucket.layout.names) - frozen for bucket in self._plan.buckets]
        if name in self._plan.bucket_of:
            self._awaited[self._plan.bucket_of[name]].discard(name)
        if self._plan.overlaps:
            next(self._schedule, None)

    def finish(self, stale: bool) -> Outcome | None:
        """None, with the gradients untouched, if this rank or another found the plan `stale`."""
        if self._awaited is not None:
            self._streams.join()
        self._awaited = None
        census = None if self._plan.overlaps else self._prepare(stale)
        if census is None or not census.stale:
            for _ in self._schedule:
                pass
        census = census or self._take_census(stale)
        if census.stale:
            for flight in self._flights:
                flight.abandon()
            return None

        while flying := [flight for flight in self._flights if not flight.landed]:
            for flight in flying:
                flight.advance()
        self._plan.scratch.recycle()
        outcome = Outcome(finite=not self._plain.read_status() & NON_FINITE)
        self._intake.deliver(census, outcome)
        for context in self._contexts:
            layout = context.gradients.layout
            self._meter.averaged(layout, ring_bytes(layout.nbytes, context.size))
            outcome.voted.update(layout.names if context.voted else ())
            for name, rule in zip(layout.names, context.applied_momentum):
                if rule is not None:
                    outcome.momentum[name] = rule
        return outcome

    def _prepare(self, stale: bool) -> Census:
        """For a method that waits for the whole gradient, and so can be told what is unused."""
        self._contexts = [self._context(bucket) for bucket in self._plan.buckets]
        census = self._take_census(stale)
        if not census.stale:
            unused = self._intake.unused(census)
            for context in self._contexts:
                context.unused = unused
            self._method.prepare(self._contexts)
        return census

    def _take_census(self, stale: bool) -> Census:
        tag = f"{self._plan.channel}.census"
        census = Flight(self._intake.census(stale), self._transport, tag, self._meter).complete()
        self._meter.totals.payload_bytes += census.nbytes
        return census

    def _issue_in_order(self) -> Iterator[None]:
        """Yields wherever it would have to wait, for as long as backward is running."""
        for number, bucket in enumerate(self._plan.buckets):
            while self._awaited and self._awaited[number]:
                # Polling is also what moves some transports along.
                if self._flights:
                    self._flights[-1].answered()
                yield
            if self._plan.overlaps:
                self._contexts.append(self._context(bucket))
            earlier = [flight for flight in self._flights if flight.followed]
            exchange, tag = bucket.route(self._contexts[number]), f"{self._plan.channel}.{number}"
            self._flights.append(Flight(exchange, self._transport, tag, self._meter, bucket.layout))
            for flight in earlier:
                while self._awaited and not flight.answered():
                    yield
                flight.advance()

    def _context(self, bucket: Bucket) -> Context:
        layout, source = bucket.layout, self._source
        context = self._plain.make(self._intake.take(layout, source.gradients(layout.names)))
        context.divisor = 1 if source.sums else context.size
        context.loss_scale, context.gain = self._loss_scale, source.gain
        context.optimizer_momentum = functools.partial(source.momentum, layout.names)
        return context
