"""Finds the mildest assignment whose step is about as short as any."""

import itertools
from collections.abc import Mapping, Sequence

from gradcomp.planning.decision import Decision, Layer
from gradcomp.planning.estimate import Estimator, Facts
from gradcomp.planning.timeline import wire_bytes
from gradcomp.planning.units import format_seconds
from gradcomp.segments import Slot

_SLACK = 0.02  # of the shortest step, which is given up for milder compression
_DOUBT = 0.05  # the same for no compression at all, since a smaller gain may be a wrong measurement
_MOST_RUNS = 12  # beyond this many, neighbouring tensors are decided together

Levels = tuple[int, ...]  # each run's place on the ladder


def decide(
    slots: Sequence[Slot],
    facts: Facts,
    min_numel: int,
    bucket_sizes: Sequence[int],
    settled: Mapping[str, Layer],
) -> Decision:
    """`slots` are in the model's order. The `settled` ones hold state, and stay as they are."""
    search = _Search(slots[::-1], facts, min_numel, settled)
    uniform = [(level,) * len(search.runs) for level in range(len(search.ladder))]
    fastest = min(itertools.product(uniform, bucket_sizes), key=lambda plan: search.seconds(*plan))
    fastest = search.quicken(*fastest), fastest[1]
    shortest = search.seconds(*fastest)
    dense = min(search.seconds(uniform[0], size) for size in bucket_sizes)
    limit = (1 + (_DOUBT if dense <= (1 + _DOUBT) * shortest else _SLACK)) * shortest

    # The strongest rung in use is lowered first, and then each run's as far as it goes.
    levels, bucket_bytes = next(
        (levels, bucket_bytes)
        for cap in uniform
        for levels in (tuple(map(min, cap, fastest[0])), cap)
        for bucket_bytes in bucket_sizes
        if search.seconds(levels, bucket_bytes) <= limit
    )
    levels = search.soften(levels, bucket_bytes, limit)

    others = {
        name: min(search.seconds(levels, size) for size in bucket_sizes)
        for name, levels in zip(search.ladder, uniform)
    }
    return Decision(
        facts,
        search.layers(levels, bucket_bytes),
        bucket_bytes,
        search.seconds(levels, bucket_bytes),
        search.wire_bytes(levels, bucket_bytes),
        others,
    )


class _Search:
    """Over `slots` in the order of backward. Those that are free to choose are cut into runs."""

    def __init__(
        self, slots: Sequence[Slot], facts: Facts, min_numel: int, settled: Mapping[str, Layer]
    ) -> None:
        self._slots, self._settled, self._min_numel = slots, settled, max(1, min_numel)
        self._estimator, self.ladder = Estimator(slots, facts), list(facts.speeds)
        free = [
            i
            for i, slot in enumerate(slots)
            if slot.numel >= self._min_numel and slot.name not in settled
        ]
        self.runs = _runs(free, [slots[i].nbytes for i in free])
        self._rungs = {i: self._rungs_for(i) for i in free}
        self._fixed = [settled[s.name].rung if s.name in settled else "Dense" for s in slots]
        self._known: dict[tuple[Levels, int], float] = {}

    def seconds(self, levels: Levels, bucket_bytes: int) -> float:
        key = levels, bucket_bytes
        if key not in self._known:
            self._known[key] = self._estimator.seconds(self._assignment(levels), bucket_bytes)
        return self._known[key]

    def wire_bytes(self, levels: Levels, bucket_bytes: int) -> float:
        return wire_bytes(self._estimator.works(self._assignment(levels), bucket_bytes))

    def quicken(self, levels: Levels, bucket_bytes: int) -> Levels:
        for run in range(len(levels)):
            levels = min(self._variants(levels, run), key=lambda x: self.seconds(x, bucket_bytes))
        return levels

    def soften(self, levels: Levels, bucket_bytes: int, limit: float) -> Levels:
        for run in range(len(levels)):
            variants = self._variants(levels, run)
            levels = next(x for x in variants if self.seconds(x, bucket_bytes) <= limit)
        return levels

    def layers(self, levels: Levels, bucket_bytes: int) -> dict[str, Layer]:
        """With their reasons, in the model's order."""
        layers = dict(self._settled)
        assignment, seconds = self._assignment(levels), self.seconds(levels, bucket_bytes)
        reasons = dict.fromkeys(range(len(self._slots)), "it is under min_numel")
        for run, level in enumerate(levels):
            milder = [self.seconds(x, bucket_bytes) for x in self._variants(levels, run)[:level]]
            others = " with its neighbours" if len(self.runs[run]) > 1 else ""
            for i in self.runs[run]:
                if assignment[i] != "Dense":
                    cost = format_seconds(max(0.0, min(milder) - seconds))
                    reasons[i] = f"anything milder{others} would add {cost}"
                elif set(self._rungs[i]) == {"Dense"}:
                    reasons[i] = "no supported method shrinks it"
                else:
                    reasons[i] = "compressing it would gain too little"
        for i, slot in reversed(list(enumerate(self._slots))):
            payload = self._estimator.payloads[assignment[i]][i]
            layers.setdefault(slot.name, Layer(assignment[i], slot.nbytes, payload, reasons[i]))
        return layers

    def _variants(self, levels: Levels, run: int) -> list[Levels]:
        return [(*levels[:run], level, *levels[run + 1 :]) for level in range(len(self.ladder))]

    def _assignment(self, levels: Levels) -> list[str]:
        assignment = list(self._fixed)
        for run, level in zip(self.runs, levels):
            for i in run:
                assignment[i] = self._rungs[i][level]
        return assignment

    def _rungs_for(self, position: int) -> list[str]:
        """By level. A rung that sends no less than a milder one gives way to it."""
        payloads = self._estimator.payloads
        return list(
            itertools.accumulate(
                self.ladder, lambda *pair: min(pair, key=lambda rung: payloads[rung][position])
            )
        )


def _runs(positions: Sequence[int], nbytes: Sequence[int]) -> list[list[int]]:
    """Neighbours, with about as many bytes in each run."""
    if len(positions) <= _MOST_RUNS:
        return [[position] for position in positions]
    runs: dict[int, list[int]] = {}
    total = sum(nbytes)
    for position, start in zip(positions, itertools.accumulate(nbytes, initial=0)):
        runs.setdefault(start * _MOST_RUNS // total, []).append(position)
    return list(runs.values())
