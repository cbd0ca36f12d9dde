"""The packed formats and their sizes. docs/payloads.md describes each."""

from dataclasses import dataclass
from typing import Literal

from gradcomp.segments import Layout

# As in csrc/common/packed_payload.h.
TILE, TILE_COLUMNS = 512, 16
_LEAST_ROW_WITH_MEANS = 32

_LEAST_FLAGGED_ROW = 4  # below this, a flag for each row would be a large part of the payload
_SUMMED_TOGETHER = 8192

Rule = Literal[
    "ternary",
    "levels",
    "threshold",
    "vote",
    "scaled_sign",
    "two_means",
    "gaussian",
    "tree",
    "float16",
    "bfloat16",
]
_WIDTHS: dict[Rule, range] = {
    **dict.fromkeys(("vote", "scaled_sign", "two_means"), range(1, 2)),
    **dict.fromkeys(("ternary", "threshold"), range(2, 3)),
    **dict.fromkeys(("float16", "bfloat16"), range(16, 17)),
    "levels": range(2, 9),
    "gaussian": range(1, 4),
    "tree": range(8, 9),
}


@dataclass(frozen=True)
class Packing:
    """A rounding rule and the width of its codes.

    `parameter` is the clip of "ternary", in RMS of the non-zeros, or the tau of "threshold".
    `stretch` multiplies the scale of "ternary".
    """

    rule: Rule
    bits: int
    parameter: float = 0.0
    stretch: float = 1.0

    def __post_init__(self) -> None:
        if self.bits not in _WIDTHS.get(self.rule, ()):
            raise ValueError(f"there is no rule {self.rule!r} with {self.bits} bits")

    @property
    def scales_tiles(self) -> bool:
        return self.rule in ("levels", "float16")

    @property
    def lacks_zero(self) -> bool:
        """Such a rule measures the tensor's own rows, to find those that are all zero."""
        return self.bits == 1 or self.rule == "gaussian"

    def has_row_means(self, row_length: int) -> bool:
        return self.rule == "two_means" and row_length >= _LEAST_ROW_WITH_MEANS

    def code_bytes(self, count: int) -> int:
        return _words(count * self.bits)

    def row_lengths(self, layout: Layout) -> tuple[int, ...]:
        """For each tensor, how many elements are measured together."""
        if not self.lacks_zero:
            return (_SUMMED_TOGETHER,) * len(layout)
        return layout.derived(_flagged_rows)

    def sizes(self, layout: Layout) -> tuple[int, ...]:
        """Each tensor's bytes of payload."""
        return layout.derived(_sizes, self)


def _flagged_rows(layout: Layout) -> tuple[int, ...]:
    pairs = zip(layout.row_lengths, layout.sizes)
    return tuple(row if row >= _LEAST_FLAGGED_ROW else size for row, size in pairs)


def _sizes(layout: Layout, packing: Packing) -> tuple[int, ...]:
    def header(size: int, row: int) -> int:
        scale = layout.state_dtype.itemsize
        if packing.scales_tiles:
            return scale * -(-size // TILE)
        if packing.has_row_means(row):
            return 2 * scale * (size // row)
        if packing.lacks_zero:
            return 2 * scale + _words(size // row)
        return 0 if packing.rule == "bfloat16" else scale

    # 16-bit codes are many, and are written past the cache if they start on a line of it.
    unit = 64 if packing.bits == 16 else 1
    pairs = zip(layout.sizes, packing.row_lengths(layout))
    sizes = (size and packing.code_bytes(size) + header(size, row) for size, row in pairs)
    return tuple(-(-size // unit) * unit for size in sizes)


def _words(bits: int) -> int:
    """In bytes."""
    return -(-bits // 32) * 4
