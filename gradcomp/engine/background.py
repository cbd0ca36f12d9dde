"""Exchanges that run on threads of their own while training goes on."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from gradcomp.engine.context import Contexts
from gradcomp.engine.flight import Flight
from gradcomp.engine.meter import Meter
from gradcomp.engine.plan import Plan
from gradcomp.engine.scratch import Scratch
from gradcomp.engine.store import Store
from gradcomp.engine.streams import SideStreams
from gradcomp.methods import Method
from gradcomp.methods.nesting import all_within
from gradcomp.segments import Segments
from gradcomp.transports import Transport
from gradcomp.transports.base import this_thread


class Background:
    """Gives the results that `average_` would, one exchange after another.

    One thread issues every round, in an order that does not depend on timing. If the method
    `pipelines`, it leaves each exchange's last round to a second thread, and starts the next.
    """

    def __init__(
        self, method: Method, plan: Plan, link: Transport, store: Store, meter: Meter
    ) -> None:
        self._method, self._plan, self._link = method, plan, link
        self._store, self._meter = store, meter
        self._pipelines = all(each.pipelines for each in all_within(method))
        self._sender, self._receiver = (
            ThreadPoolExecutor(1, f"gradcomp {job}", _stand_beside_training)
            for job in ("sender", "receiver")
        )

    def start(
        self, number: int, buckets: Sequence[Segments], scratch: Scratch, streams: SideStreams
    ) -> Future[None]:
        """Overwrites `buckets` with their means. All three arguments are in use until it ends."""
        contexts = Contexts(self._plan, number, self._link, self._store, scratch)
        streams.follow_current()

        def send() -> list[Flight[None]]:
            with streams.entered():
                return self._send(number, buckets, contexts)

        def receive() -> None:
            with streams.entered():
                for flight in sent.result():
                    flight.advance()
                    if not flight.landed:  # its rounds would have no fixed order
                        raise RuntimeError("a method that pipelines must mark rounds `followed`")
                contexts.read_status()
            scratch.recycle()

        sent = self._sender.submit(send)
        return self._receiver.submit(receive)

    def _send(
        self, number: int, buckets: Sequence[Segments], contexts: Contexts
    ) -> list[Flight[None]]:
        each = list(map(contexts.make, buckets))
        if not self._method.overlaps:
            self._method.prepare(each)
        flights = []
        for position, (bucket, context) in enumerate(zip(self._plan.buckets, each)):
            tag, exchange = f"{self._plan.channel}.{number}.{position}", bucket.route(context)
            flights.append(Flight(exchange, self._link, tag, self._meter, bucket.layout))
            self._meter.averaged(bucket.layout)
        while unsettled := list(filter(self._may_change_state, flights)):
            for flight in unsettled:
                flight.advance()
        self._store.commit(unused=(), rescale=1.0)
        return flights

    def _may_change_state(self, flight: Flight[None]) -> bool:
        return flight.followed if self._pipelines else not flight.landed


def _stand_beside_training() -> None:
    this_thread.is_beside_training = True
