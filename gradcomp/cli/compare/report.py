"""A comparison as text, as JSON and as a plot."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from gradcomp.cli.compare.rows import Row
from gradcomp.planning.decision import Decision
from gradcomp.planning.link import Link
from gradcomp.planning.timeline import Pace
from gradcomp.planning.units import format_seconds
from gradcomp.stats import format_bytes, format_table

FORMAT = 1
_COLOURS = {"Auto": "tab:orange", "Dense": "dimgrey", "FP16": "darkgrey"}


@dataclass(frozen=True)
class Comparison:
    model: str
    parameters: int
    device: str
    ranks: int
    link: Link
    is_projection: bool  # whether no run of so many ranks has measured the link
    pace: Pace | None
    rows: Sequence[Row]  # fastest first
    decision: Decision
    projections: Sequence[Decision]  # for more ranks

    @property
    def title(self) -> str:
        return f"{self.ranks:,} ranks{' (a projection)' * self.is_projection}, {self.link}"

    @property
    def time_label(self) -> str:
        return "predicted step" if self.pace else "predicted exchange"


def as_text(comparison: Comparison) -> str:
    pace = comparison.pace
    dense = next(row for row in comparison.rows if row.method == "Dense")
    table: list[tuple[str, ...]] = [
        ("method", "payload", "on the wire", "state", "codec", comparison.time_label, "speed")
    ]
    table += [
        (
            row.method + " *" * row.bytes_follow_values,
            *map(format_bytes, (row.payload_bytes, row.wire_bytes, row.state_bytes)),
            *map(format_seconds, (row.codec_seconds, row.step_seconds)),
            f"{dense.step_seconds / row.step_seconds:.2f}x",
        )
        for row in comparison.rows
    ]
    projected: list[tuple[str, ...]] = [("ranks", "Dense", "FP16", "Auto", "which uses")]
    projected += [
        (
            f"{each.facts.ranks:,}",
            *map(format_seconds, (each.others["Dense"], each.others["FP16"], each.seconds)),
            ", ".join(each.rungs()),
        )
        for each in comparison.projections
    ]
    parts = [
        f"{comparison.model}: {comparison.parameters:,} parameters on {comparison.device}; "
        f"{comparison.title}.",
        f"A step with no communication takes {format_seconds(pace.step)}."
        if pace
        else "The model was not run, so times leave out its own work and any overlap with it. "
        "Give --input, or return inputs from the factory.",
        "",
        format_table(table, left=(0,)),
        "",
        "Bytes are one rank's in a step. Codec time is measured here, and speed is against Dense.",
    ]
    if any(row.bytes_follow_values for row in comparison.rows):
        parts.append("* Its bytes follow the gradients' values, and will differ in real training.")
    family, rungs = comparison.decision.facts.family, ", ".join(comparison.decision.rungs())
    parts.append(f"Speed is not accuracy. Of the methods that suit {family}, Auto uses: {rungs}.")
    link = comparison.link
    if 2 * (comparison.ranks - 1) * link.latency > 8 * dense.wire_bytes / link.bandwidth:
        parts.append(
            "Latency costs more than bandwidth here, and compression cannot hide it. "
            "gradcomp.DelayedAveraging can."
        )
    if comparison.projections:
        parts += ["", "A projection to larger rings on this link, which nothing here has measured:"]
        parts += [format_table(projected, left=(4,))]
    return "\n".join(parts)


def write_json(comparison: Comparison, path: Path) -> None:
    pace, link = comparison.pace, comparison.link
    fields = {
        "format": FORMAT,
        "model": comparison.model,
        "parameters": comparison.parameters,
        "device": comparison.device,
        "ranks": comparison.ranks,
        "is_projection": comparison.is_projection,
        "link": {
            "bits_per_second": link.bandwidth,
            "latency_seconds": link.latency,
            "measured": link.measured,
        },
        "compute_seconds": pace and pace.step,
        "backward_seconds": pace and pace.backward,
        "methods": list(map(dataclasses.asdict, comparison.rows)),
        "auto": {name: layer.rung for name, layer in comparison.decision.layers.items()},
        "projections": [
            {"ranks": each.facts.ranks, "step_seconds": {**each.others, "Auto": each.seconds}}
            for each in comparison.projections
        ],
    }
    path.write_text(json.dumps(fields, indent=2) + "\n")


def write_plot(comparison: Comparison, path: Path) -> None:
    from matplotlib.figure import Figure

    rows = comparison.rows[::-1]
    panels: dict[str, Callable[[Row], float]] = {
        f"{comparison.time_label.capitalize()}, ms": lambda row: 1e3 * row.step_seconds,
        "On the wire, MB": lambda row: row.wire_bytes / 1e6,
        "Codec, ms": lambda row: 1e3 * row.codec_seconds,
        "State, MB": lambda row: row.state_bytes / 1e6,
    }
    figure = Figure(figsize=(12, 1.5 + 0.24 * len(rows)), layout="constrained")
    figure.suptitle(f"{comparison.model}: {comparison.title}", parse_math=False)
    colours = [_COLOURS.get(row.method, "tab:blue") for row in rows]
    for axes, (label, read) in zip(figure.subplots(1, 4, sharey=True), panels.items()):
        bars = axes.barh([row.method for row in rows], list(map(read, rows)), color=colours)
        axes.bar_label(bars, fmt=_figure, padding=2, size=8)
        axes.margins(x=0.2, y=0.01)
        axes.set_xlabel(label)
    figure.savefig(path, dpi=110)


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
