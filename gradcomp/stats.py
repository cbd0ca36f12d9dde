"""What a method has done on this rank."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, fields


@dataclass
class _Bytes:
    gradient_bytes: int = 0
    payload_bytes: int = 0
    residual_norm: float = 0.0

    @property
    def ratio(self) -> float:
        """Gradient bytes for each byte of payload; 1 before anything is sent."""
        return self.gradient_bytes / self.payload_bytes if self.payload_bytes else 1.0


@dataclass
class LayerStats(_Bytes):
    """One tensor's part of the totals."""


@dataclass
class Stats(_Bytes):
    """This rank's totals since the method was made. docs/reference.md defines each."""

    steps: int = 0
    skipped_steps: int = 0
    collectives: int = 0
    wire_bytes: int = 0
    dense_wire_bytes: int = 0
    state_bytes: int = 0
    codec_seconds: float = 0.0
    wait_seconds: float = 0.0
    layers: dict[str, LayerStats] = field(default_factory=dict)

    @classmethod
    def total(cls, parts: Sequence[Stats]) -> Stats:
        """The sum over the optimizers that share a method. Their layers are numbered apart."""
        total = cls(residual_norm=math.hypot(*(part.residual_norm for part in parts)))
        for number, part in enumerate(parts):
            for name in _numbers(part).keys() - {"residual_norm", "ratio"}:
                setattr(total, name, getattr(total, name) + getattr(part, name))
            prefix = f"{number}/" if len(parts) > 1 else ""
            total.layers.update({prefix + name: layer for name, layer in part.layers.items()})
        return total

    def as_dict(self, layers: bool = False) -> dict[str, float]:
        """Flat, for a logger. With `layers`, also keys such as `layers/fc.weight/ratio`."""
        flat = _numbers(self)
        for name, layer in self.layers.items() if layers else ():
            flat.update({f"layers/{name}/{key}": value for key, value in _numbers(layer).items()})
        return flat

    def __str__(self) -> str:
        rows = [("layer", "gradient", "payload", "ratio", "residual")]
        entries: list[tuple[str, _Bytes]] = [*self.layers.items(), ("total", self)]
        for name, entry in entries:
            rows.append(
                (
                    name,
                    format_bytes(entry.gradient_bytes),
                    format_bytes(entry.payload_bytes),
                    f"{entry.ratio:.1f}x",
                    f"{entry.residual_norm:.3g}",
                )
            )
        return "\n".join(
            [
                format_table(rows, left=(0,)),
                f"{self.steps} steps, {self.skipped_steps} skipped; "
                f"{format_bytes(self.wire_bytes)} on the wire "
                f"(dense ring allreduce: {format_bytes(self.dense_wire_bytes)})",
                f"{self.codec_seconds:.3g} s in the codec, {self.wait_seconds:.3g} s waiting; "
                f"{format_bytes(self.state_bytes)} of state",
            ]
        )


def format_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


def format_table(rows: Sequence[Sequence[str]], left: Collection[int]) -> str:
    """The columns in `left` are aligned left, and the others right."""
    # A name with control characters must not move the cursor or break the table.
    rows = [[cell if cell.isprintable() else repr(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join(
        "   ".join(
            cell.ljust(width) if i in left else cell.rjust(width)
            for i, (cell, width) in enumerate(zip(row, widths))
        ).rstrip()
        for row in rows
    )


def _numbers(entry: _Bytes) -> dict[str, float]:
    names = [item.name for item in fields(entry) if item.name != "layers"]
    return {name: getattr(entry, name) for name in [*names, "ratio"]}
