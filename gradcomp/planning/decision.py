"""What `Auto` has chosen: as a method, as a checkpoint's text, and in words."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gradcomp.methods import Dense, Method, PerLayer
from gradcomp.methods.per_layer import Pattern
from gradcomp.planning.estimate import Facts
from gradcomp.planning.ladder import RUNGS
from gradcomp.planning.link import Link
from gradcomp.planning.speeds import Speed
from gradcomp.planning.timeline import Pace
from gradcomp.planning.units import format_seconds
from gradcomp.segments import Slot
from gradcomp.stats import format_bytes, format_table


class Layer(NamedTuple):
    rung: str
    gradient_bytes: int
    payload_bytes: int
    reason: str


@dataclass(frozen=True)
class Decision:
    facts: Facts
    layers: Mapping[str, Layer]
    bucket_bytes: int
    seconds: float  # of a step, as predicted
    wire_bytes: float  # that a rank sends in it
    others: Mapping[str, float]  # the same time, with each rung for all layers

    def rungs(self) -> list[str]:
        """Those in use, the one with most of the gradient first."""
        shares: Counter[str] = Counter()
        for layer in self.layers.values():
            shares[layer.rung] += layer.gradient_bytes
        return [rung for rung, _ in shares.most_common()]

    def settled(self, slots: Sequence[Slot]) -> dict[str, Layer]:
        """The layers that a later plan must keep: all but dense ones whose size has changed."""
        sizes = {slot.name: slot.nbytes for slot in slots}
        return {
            name: layer
            for name, layer in self.layers.items()
            if layer.rung != "Dense" or sizes.get(name) in (None, layer.gradient_bytes)
        }

    def method(self, warmup_steps: int = 0) -> Method:
        rules = [
            (_named(names), rung.method())
            for key, rung in RUNGS.items()
            if key != "Dense"
            and (names := {name for name, layer in self.layers.items() if layer.rung == key})
        ]
        if not rules:
            return Dense(bucket_bytes=self.bucket_bytes)
        return PerLayer(rules, warmup_steps=warmup_steps, bucket_bytes=self.bucket_bytes)

    def dump(self) -> dict[str, Any]:
        """For JSON."""
        return dataclasses.asdict(self)

    @classmethod
    def parse(cls, fields: Mapping[str, Any]) -> Decision:
        facts = dict(fields["facts"])
        facts["link"], facts["pace"] = Link(**facts["link"]), Pace(**facts["pace"])
        facts["speeds"] = {rung: Speed(*speed) for rung, speed in facts["speeds"].items()}
        layers = {name: Layer(*layer) for name, layer in fields["layers"].items()}
        return cls(**{**fields, "facts": Facts(**facts), "layers": layers})

    def __str__(self) -> str:
        facts, pace = self.facts, self.facts.pace
        known = "measured" if facts.link.measured else "assumed"
        rungs = [("for all layers", f"codec, {known}", "predicted step")]
        rungs += [
            (rung, f"{1e9 * speed.by_element:.2g} ns an element", format_seconds(self.others[rung]))
            for rung, speed in facts.speeds.items()
        ]
        layers = [("layer", "gradient", "payload", "method", "because")]
        layers += [
            (name, format_bytes(dense), format_bytes(payload), rung, reason)
            for name, (rung, dense, payload, reason) in self.layers.items()
        ]
        bucket = f"{self.bucket_bytes / 2**20:.3g} MiB"
        advice = (
            '; if it is like SGD or Adam, say so with Auto(optimizer="SGD") or "Adam"'
            if "optimizer" in facts.family
            else ""
        )
        return "\n".join(
            [
                f"Link: {facts.ranks} ranks, {facts.link}.",
                f"Step without communication, {known}: {format_seconds(pace.step)}, "
                f"of which backward can hide {format_seconds(pace.backward)}.",
                f"Methods that keep accuracy with {facts.family}, mildest first{advice}:",
                format_table(rungs, left=(0,)),
                f"Plan: a predicted step of {format_seconds(self.seconds)}, in which a rank sends "
                f"{format_bytes(self.wire_bytes)}. Buckets hold {bucket}.",
                format_table(layers, left=(0, 3, 4)),
            ]
        )


def _named(names: Collection[str]) -> Pattern:
    return lambda name, _: name in names
