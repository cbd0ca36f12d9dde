"""Rehearses each method on the user's gradients, and predicts its step."""

import gc
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from gradcomp.cli.compare.workload import Workload
from gradcomp.integrations.sgd import is_sgd
from gradcomp.methods import (
    BF16,
    DGC,
    FP16,
    QSGD,
    Atomo,
    Dense,
    DoubleSqueeze,
    Dynamic8Bit,
    EntireModel,
    EstK,
    GradiVeQ,
    Method,
    OneBit,
    PowerSGD,
    QDiff,
    RandomK,
    ScaledSign,
    SignSGD,
    Signum,
    TernGrad,
    ThreeLC,
    Threshold,
    TopK,
    UnbiasedSparse,
)
from gradcomp.planning.auto import Auto
from gradcomp.planning.decision import Decision
from gradcomp.planning.estimate import Facts
from gradcomp.planning.ladder import LADDERS, family_of
from gradcomp.planning.link import Link
from gradcomp.planning.rehearsal import rehearse
from gradcomp.planning.speeds import measure_speeds
from gradcomp.planning.timeline import Pace, step_seconds, wire_bytes

_WITH_DEFAULTS = (
    *(Dense, FP16, BF16, Dynamic8Bit, QSGD, TernGrad, ThreeLC, OneBit, ScaledSign, SignSGD, Signum),
    *(QDiff, PowerSGD, Atomo, RandomK, UnbiasedSparse, TopK, EstK, DGC),
)
METHODS: dict[str, Callable[..., Method]] = {
    **{kind.__name__: kind for kind in _WITH_DEFAULTS},
    "PowerSGD(32)": lambda: PowerSGD(32),
    "Threshold": Threshold,
    "GradiVeQ": lambda: GradiVeQ(2, 1022, warmup_steps=0),  # so that it is timed as it projects
    "DoubleSqueeze(TernGrad)": lambda: DoubleSqueeze(TernGrad()),
    "EntireModel(TopK)": lambda: EntireModel(TopK()),
}
_FOLLOW_VALUES = {"ThreeLC", "QDiff", "Threshold", "GradiVeQ"}


@dataclass(frozen=True)
class Row:
    """One rank's part of one step."""

    method: str
    payload_bytes: int
    wire_bytes: int
    state_bytes: int
    codec_seconds: float
    step_seconds: float
    bytes_follow_values: bool


def method_for(name: str, workload: Workload) -> Method:
    return (
        Threshold(_high_magnitude(workload.gradients)) if name == "Threshold" else METHODS[name]()
    )


def row_for(name: str, method: Method, workload: Workload, link: Link, ranks: int) -> Row:
    works, payload_bytes, state_bytes = rehearse(method, workload.gradients, ranks)
    gc.collect()  # buckets and methods refer to each other, and the next needs their memory
    return Row(
        name,
        payload_bytes,
        round(wire_bytes(works)),
        state_bytes,
        sum(work.codec_seconds for work in works),
        step_seconds(works, link, ranks, workload.pace or Pace()),
        name in _FOLLOW_VALUES,
    )


def decision_for(workload: Workload, link: Link, ranks: int) -> Decision:
    """What `Auto` would decide."""
    kind, groups = type(workload.optimizer), workload.optimizer.param_groups
    family = family_of(kind, None, [group["momentum"] for group in groups if is_sgd(kind)])
    speeds = measure_speeds(LADDERS[family], workload.slots, ranks)
    facts = Facts(ranks, family, link, workload.pace or Pace(), speeds)
    return Auto().plan(workload.slots, facts, {}, overlaps=workload.pace is not None)


def _high_magnitude(gradients: Mapping[str, Tensor]) -> float:
    """Which about 1% of the elements pass."""
    stride = 1 + sum(map(Tensor.numel, gradients.values())) // 1_000_000
    sample = torch.cat([each.flatten()[::stride].float() for each in gradients.values()])
    return float(sample.nan_to_num().abs().quantile(0.99)) or 1.0
