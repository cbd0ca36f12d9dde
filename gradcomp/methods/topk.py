"""Top-k gradient dropping (Aji and Heafield, 2017)."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gradcomp.methods import arguments
from gradcomp.methods.base import Method, Options
from gradcomp.methods.feedback import feedback_for
from gradcomp.methods.largest import exchange_largest
from gradcomp.protocol import Context, Exchange

if TYPE_CHECKING:
    from typing_extensions import Unpack


class TopK(Method):
    """Sends each tensor's largest entries, and keeps the rest for later steps.

    Args:
        density: The fraction of each tensor that is sent.
    """

    def __init__(self, density: float = 0.01, **options: Unpack[Options]) -> None:
        self.density = arguments.density(density)
        super().__init__(**options)

    def exchange(self, context: Context) -> Exchange:
        return exchange_largest(context, self.density, *feedback_for(context))
