"""Predicts a step for any assignment of rungs to tensors, without running it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gradcomp.engine.plan import fuse
from gradcomp.planning.ladder import RUNGS
from gradcomp.planning.link import Link
from gradcomp.planning.speeds import Speed
from gradcomp.planning.timeline import Pace, Work, step_seconds
from gradcomp.segments import Layout, Slot


@dataclass(frozen=True)
class Facts:
    """All that a decision rests on, apart from the tensors."""

    ranks: int
    family: str  # of the optimizer
    link: Link
    pace: Pace
    speeds: Mapping[str, Speed]  # of the family's ladder, mildest first
    keeps_copy: bool = False  # of all gradients, if any is compressed


class Estimator:
    """For `slots` in the order of backward. An assignment lists each one's rung."""

    def __init__(self, slots: Sequence[Slot], facts: Facts) -> None:
        self._facts, self._names = facts, [slot.name for slot in slots]
        self._sizes, self._nbytes = [s.numel for s in slots], [s.nbytes for s in slots]
        self._types = [f"{slot.dtype} {slot.device}" for slot in slots]
        by_type: dict[str, list[int]] = defaultdict(list)
        for position, kind in enumerate(self._types):
            by_type[kind].append(position)
        self.payloads = {rung: [0] * len(slots) for rung in facts.speeds}
        self._exchanges = {}
        for kind, positions in by_type.items():
            layout = Layout([slots[i] for i in positions])
            for rung, payloads in self.payloads.items():
                self._exchanges[rung, kind] = RUNGS[rung].exchange(layout, facts.ranks)
                for position, payload in zip(positions, RUNGS[rung].payloads(layout)):
                    payloads[position] = payload

    def works(self, assignment: Sequence[str], bucket_bytes: int) -> list[Work]:
        kinds = list(zip(assignment, self._types))
        works = []
        for members in fuse(zip(kinds, self._nbytes, [bucket_bytes] * len(kinds))):
            rung, _ = kind = kinds[members[0]]
            speed, payloads = self._facts.speeds[rung], self.payloads[rung]
            codec = speed.by_bucket + speed.by_element * sum(self._sizes[i] for i in members)
            transfers = self._exchanges[kind](sum(payloads[i] for i in members))
            works.append(Work([self._names[i] for i in members], codec, transfers))
        return works

    def seconds(self, assignment: Sequence[str], bucket_bytes: int) -> float:
        facts = self._facts
        seconds = step_seconds(
            self.works(assignment, bucket_bytes), facts.link, facts.ranks, facts.pace
        )
        if facts.keeps_copy and any(rung != "Dense" for rung in assignment):
            seconds += sum(self._sizes) * facts.speeds["Dense"].by_element / 2  # which makes two
        return seconds
