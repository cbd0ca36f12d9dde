"""`Auto`, which measures a run and then chooses each layer's method."""

from __future__ import annotations

import json
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from gradcomp.engine import Source, gather_json
from gradcomp.engine.adviser import Advice, Advised, Adviser
from gradcomp.engine.meter import Meter
from gradcomp.engine.plan import usual_bucket_bytes
from gradcomp.methods import Dense
from gradcomp.methods.base import Options
from gradcomp.planning import units
from gradcomp.planning.decision import Decision, Layer
from gradcomp.planning.estimate import Facts
from gradcomp.planning.ladder import LADDERS, family_of
from gradcomp.planning.link import USUAL_LATENCY, Link, measure_link
from gradcomp.planning.search import decide
from gradcomp.planning.speeds import Speed, assumed_speeds, measure_speeds
from gradcomp.planning.stopwatch import Stopwatch, assumed_pace
from gradcomp.segments import Slot
from gradcomp.transports import Transport

if TYPE_CHECKING:
    from typing_extensions import Unpack

_WATCHED_STEPS = 3
_SMALLER_BUCKETS = 4 << 20, 1 << 20  # bytes; these leave earlier, at the price of more rounds
_OPTIMIZERS = {"sgd": "SGD", "adam": "Adam", "adamw": "Adam"}


class Auto(Advised):
    """Gives each layer the mildest compression that makes the step about as short as it can be.

    Its first three exchanges are dense, while it times the steps. It then measures the link and
    the codecs, and keeps to its plan, which checkpoints carry.

    Args:
        bandwidth: Such as "1Gbit", or bits a second. With it nothing is measured, and the plan is
            the same in every run, from the first step.
        latency: With `bandwidth`, the round trip, such as "20ms", or seconds. By default 0.1 ms.
        backward: With `bandwidth`, how long a backward pass takes. By default a guess from the
            number of parameters.
        optimizer: "SGD" or "Adam", for `average_` or for an optimizer that behaves like one.
            Otherwise those get no more than 16-bit compression.
    """

    def __init__(
        self,
        bandwidth: float | str | None = None,
        *,
        latency: float | str | None = None,
        backward: float | str | None = None,
        optimizer: str | None = None,
        **options: Unpack[Options],
    ) -> None:
        if bandwidth is None and (latency, backward) != (None, None):
            raise ValueError(
                "latency= and backward= go with bandwidth=; without it all is measured"
            )
        self.bandwidth = None if bandwidth is None else units.bits_a_second(bandwidth)
        self.latency = None if latency is None else units.seconds(latency, "latency")
        self.backward = None if backward is None else units.seconds(backward, "backward")
        self.optimizer = _OPTIMIZERS.get(optimizer.lower()) if isinstance(optimizer, str) else None
        if optimizer is not None and self.optimizer is None:
            raise ValueError(f'optimizer must be "SGD", "Adam" or None, not {optimizer!r}')
        super().__init__(**options)

    def adviser(self, source: Source) -> Adviser:
        return _Planner(self, source)

    def decisions(self) -> list[Decision]:
        """One for each optimizer that has a plan so far."""
        saved = [*(stream.snapshot() for stream in self.streams), *self.unclaimed]
        return [_read(each.choice)[1] for each in saved if each and each.choice]

    def explain(self, show: bool = True) -> str:
        """Prints the plan with its reasons, unless `show` is False, and returns that text."""
        text = "\n\n".join(map(str, self.decisions())) or (
            "Auto has no plan. It sends dense gradients where there is only one rank, "
            f"and for the {_WATCHED_STEPS} steps that it times."
        )
        if show:
            print(text)
        return text

    def plan(
        self, slots: Sequence[Slot], facts: Facts, settled: Mapping[str, Layer], overlaps: bool
    ) -> Decision:
        sizes = [usual_bucket_bytes(slots[0], overlaps), *(_SMALLER_BUCKETS if overlaps else ())]
        sizes = [self.bucket_bytes] if self.bucket_bytes else sizes
        return decide(slots, facts, self.min_numel, sizes, settled)


class _Watched(Dense):
    """Nothing leaves during backward, which can then be timed alone."""

    overlaps = False


class _Planner(Adviser):
    """A layer keeps its method for as long as its state, so no residual is left behind."""

    def __init__(self, auto: Auto, source: Source) -> None:
        self._auto, self._source = auto, source
        self._watch: Stopwatch | None = None  # while steps are being timed
        self._largest: Slot | None = None

    def notice_gradient(self, name: str) -> None:
        if self._watch is not None:
            self._watch.notice(name, *self._source.gradients([name]))

    def notice_exchange(self) -> bool:
        if self._watch is None or self._largest is None:
            return False
        self._watch.stop(self._largest.device)
        return len(self._watch.laps) >= _WATCHED_STEPS

    def notice_result(self) -> None:
        if self._watch is not None:
            self._watch.start()

    def advise(
        self, slots: Sequence[Slot], loaded: str | None, transport: Transport, meter: Meter
    ) -> Advice:
        auto, watch = self._auto, self._watch if loaded is None else None
        self._watch = None
        if transport.size == 1 or not slots:
            self.choice = ""
            return Advice(Dense(bucket_bytes=auto.bucket_bytes), keeps_state=False)
        self._largest = max(slots, key=lambda slot: slot.numel)

        # The leader is a rank that has loaded a checkpoint, holds a plan, or has seen a backward.
        held = self.choice if loaded is None else loaded
        standing = [loaded is not None, bool(held), bool(watch and watch.pace.ready)]
        timed = len(watch.laps) if watch else 0
        standings, laps = zip(*gather_json(transport, [standing, timed], meter))
        leader = standings.index(max(standings))

        def from_leader(value: object) -> Any:
            own = value if transport.rank == leader else None
            return gather_json(transport, own, meter)[leader]

        premises = [transport.size, {**auto.settings(), "warmup_steps": None}]
        held, family, is_loaded = from_leader([held, self._family(slots), loaded is not None])
        saved_premises, earlier = _read(held) if held else (None, None)
        has_other_optimizer = is_loaded and earlier and earlier.facts.family != family
        if saved_premises != premises or has_other_optimizer:
            earlier = None

        if earlier is not None:
            facts = earlier.facts
        elif auto.bandwidth is not None:
            facts = self._assume(slots, family, auto.bandwidth, transport.size)
        elif watch is not None and min(laps) >= _WATCHED_STEPS:
            facts = self._measure(slots, family, watch, transport, meter)
        else:
            self.choice, self._watch = "", watch or Stopwatch()
            return Advice(_Watched(bucket_bytes=auto.bucket_bytes), keeps_state=False)

        settled = earlier.settled(slots) if earlier else {}
        if any(slot.name not in settled for slot in slots):
            if transport.rank == leader:
                held = _write(premises, auto.plan(slots, facts, settled, self._source.gradual))
            held = from_leader(held)
        self.choice = held
        return Advice(_read(held)[1].method(auto.warmup_steps), keeps_state=earlier is not None)

    def _family(self, slots: Sequence[Slot]) -> str:
        rules = self._source.momentum([slot.name for slot in slots]) or ()
        betas = [rule.beta for rule in rules]
        return family_of(self._source.optimizer_class, self._auto.optimizer, betas)

    def _assume(self, slots: Sequence[Slot], family: str, bandwidth: float, ranks: int) -> Facts:
        assert self._largest is not None
        auto = self._auto
        link = Link(bandwidth, USUAL_LATENCY if auto.latency is None else auto.latency)
        pace = assumed_pace(slots, auto.backward, self._source.gradual)
        speeds = assumed_speeds(LADDERS[family], self._largest.device)
        return Facts(ranks, family, link, pace, speeds, self._source.keeps_copy)

    def _measure(
        self,
        slots: Sequence[Slot],
        family: str,
        watch: Stopwatch,
        transport: Transport,
        meter: Meter,
    ) -> Facts:
        """The ranks' medians, with the leader's order of backward."""
        assert self._largest is not None
        link = measure_link(transport, self._largest.device, meter)
        own = measure_speeds(LADDERS[family], slots, transport.size)
        steps, timed = zip(*gather_json(transport, [watch.pace.step, own], meter))
        speeds = {
            rung: Speed(*map(statistics.median, zip(*(theirs[rung] for theirs in timed))))
            for rung in own
        }
        pace = replace(watch.pace, step=max(statistics.median(steps), watch.pace.backward))
        return Facts(transport.size, family, link, pace, speeds, self._source.keeps_copy)


def _write(premises: object, decision: Decision) -> str:
    return json.dumps([premises, decision.dump()])


def _read(choice: str) -> tuple[object, Decision]:
    premises, fields = json.loads(choice)
    return premises, Decision.parse(fields)
