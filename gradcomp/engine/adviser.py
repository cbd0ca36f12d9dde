"""For a method that stands for another, which is chosen for each engine as it runs."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from gradcomp.engine.meter import Meter
from gradcomp.engine.source import Source
from gradcomp.methods import Method
from gradcomp.protocol import Context, Exchange
from gradcomp.segments import Slot
from gradcomp.transports import Transport


class Advice(NamedTuple):
    method: Method
    keeps_state: bool  # False if what an earlier method has left would not fit this one


class Adviser(ABC):
    """Watches one engine's steps, and names the method that they run."""

    choice = ""  # what it has decided, which checkpoints carry

    @abstractmethod
    def notice_gradient(self, name: str) -> None:
        """Backward has finished this gradient."""

    @abstractmethod
    def notice_exchange(self) -> bool:
        """An exchange is about to be completed. Returns whether `advise` is due first."""

    @abstractmethod
    def notice_result(self) -> None:
        """That exchange has ended."""

    @abstractmethod
    def advise(
        self, slots: Sequence[Slot], loaded: str | None, transport: Transport, meter: Meter
    ) -> Advice:
        """All ranks call it after each handshake, and must get the same advice.

        `loaded` is the `choice` in this rank's checkpoint, if it has just loaded one.
        """


class Advised(Method):
    nests = False

    @abstractmethod
    def adviser(self, source: Source) -> Adviser: ...

    def exchange(self, context: Context) -> Exchange:
        raise TypeError(f"{type(self).__name__} has no exchange of its own; its adviser names one")
