"""Top-k gradient dropping (Aji and Heafield, 2017)."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gradcomp.methods import arguments
from gradcomp.methods.coded import CodedOptions
from gradcomp.methods.largest import Sparsifier
from gradcomp.protocol import Context, Exchange

if TYPE_CHECKING:
    from typing_extensions import Unpack


class TopK(Sparsifier):
    """Sends each tensor's largest entries, and keeps the rest for later steps.

    Args:
        density: The fraction of each tensor that is sent.
    """

    def __init__(self, density: float = 0.01, **options: Unpack[CodedOptions]) -> None:
        self.density = arguments.density(density)
        super().__init__(**options)

    def exchange(self, context: Context) -> Exchange:
        return self.send_largest(context, self.density)
