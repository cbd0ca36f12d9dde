"""Top-k gradient dropping (Aji and Heafield, 2017)."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gradcomp.methods.coded import Coded, CodedOptions
from gradcomp.methods.sparsifier import Sparsifier

if TYPE_CHECKING:
    from typing_extensions import Unpack


class TopK(Sparsifier):
    """Sends each tensor's largest entries, and keeps the rest for later steps.

    Args:
        density: The fraction of each tensor that is sent.
        values: A quantizer for the values that are sent, such as `QSGD()`. None sends float32.
    """

    def __init__(
        self, density: float = 0.01, values: Coded | None = None, **options: Unpack[CodedOptions]
    ) -> None:
        super().__init__(density, values, **options)
