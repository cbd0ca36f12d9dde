"""What the methods that hold other methods share."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from gradcomp.methods.base import Method, Options
from gradcomp.protocol import Context, Exchange, Round, Rounds, Route
from gradcomp.segments import Slot

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Wrapper(Method):
    """Leaves to one inner method whatever a subclass does not take over."""

    pipelines = True

    def __init__(self, inner: Method, **options: Unpack[Options]) -> None:
        check_inner(self, inner)
        self.inner = inner
        options.setdefault("min_numel", 0)
        super().__init__(**options)

    def inner_methods(self) -> Sequence[Method]:
        return [self.inner]

    def survey(self, slots: Sequence[Slot]) -> dict[str, object]:
        return self.inner.survey(slots)

    def route(self, slot: Slot) -> Route:
        return Apart(super().route(slot), self.inner.route(slot))

    def is_inseparable(self, slot: Slot) -> bool:
        return self.inner.is_inseparable(slot)

    @property
    def needs_shapes(self) -> bool:  # type: ignore[override]
        return self.inner.needs_shapes

    @property
    def overlaps(self) -> bool:
        return self.inner.overlaps

    def prepare(self, contexts: Sequence[Context]) -> None:
        self.inner.prepare(contexts)

    def compensated(self) -> Method:
        twin = copy.copy(self)
        twin.inner = self.inner.compensated()
        return twin

    def exchange(self, context: Context) -> Exchange:
        return self.inner.route(context.gradients.layout.slots[0])(context)


def all_within(method: Method) -> list[Method]:
    """The method, and those inside it at any depth."""
    return [method, *(each for inner in method.inner_methods() for each in all_within(inner))]


def check_inner(outer: Method, inner: object) -> None:
    name = type(outer).__name__
    if not isinstance(inner, Method):
        raise TypeError(f"{name} takes methods, such as gradcomp.DGC(), not {inner!r}")
    if not inner.nests:
        raise ValueError(
            f"{type(inner).__name__} plans the whole exchange, so {name} cannot hold it"
        )
    if inner.scaler is not None:
        raise ValueError(f"give scaler= to {name}, and not to the methods inside it")


@dataclass(frozen=True)
class Apart:
    """A route that shares buckets only with those of the same `kind`."""

    route: Route
    kind: Hashable

    def __call__(self, context: Context) -> Exchange:
        return self.route(context)


def answer_rounds(exchange: Exchange, perform: Callable[[Round], Rounds]) -> Exchange:
    """Runs an inner exchange, each of whose rounds `perform` turns into rounds of its own."""
    request = next(exchange, None)
    while request is not None:
        answer = yield from perform(request)
        try:
            request = exchange.send(answer)
        except StopIteration:
            return
