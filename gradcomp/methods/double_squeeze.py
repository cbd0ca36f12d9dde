"""DoubleSqueeze (Tang et al., 2019)."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gradcomp.methods.base import Method, Options
from gradcomp.methods.nesting import Wrapper, check_inner

if TYPE_CHECKING:
    from typing_extensions import Unpack


class DoubleSqueeze(Wrapper):
    """Compresses each rank's gradient and then the mean, and keeps both errors for later steps.

    Args:
        inner: The codec. If it rounds or samples at random, it takes the nearest or largest here.
    """

    def __init__(self, inner: Method, **options: Unpack[Options]) -> None:
        check_inner(self, inner)
        super().__init__(inner.compensated(), **options)

    def compensated(self) -> Method:
        return self
