"""What benchmarks/accuracy.py trains with: each method's defaults, then the papers' comparisons."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import gradcomp

RESULTS = Path("build/accuracy.jsonl")


@dataclass(frozen=True)
class Recipe:
    make: Callable[..., gradcomp.Method]
    rate: float = 0.05
    momentum: float = 0.9
    takes_momentum: bool = False  # from SGD, or with `average_` as an argument


class Uncompensated(gradcomp.ScaledSign):
    error_feedback = False


def slowly(make: Callable[..., gradcomp.Method], takes_momentum: bool = True) -> Recipe:
    """At momentum 0.99, with steps of the usual size."""
    return Recipe(make, 0.005, 0.99, takes_momentum)


DEFAULTS = {
    "Dense": Recipe(gradcomp.Dense),
    "DGC": Recipe(gradcomp.DGC, takes_momentum=True),
    "TopK": Recipe(gradcomp.TopK),
    "EstK": Recipe(gradcomp.EstK, takes_momentum=True),
    "RandomK": Recipe(gradcomp.RandomK),
    "UnbiasedSparse": Recipe(gradcomp.UnbiasedSparse),
    "Threshold": Recipe(partial(gradcomp.Threshold, 0.02)),
    "ThreeLC": Recipe(gradcomp.ThreeLC),
    "TernGrad": Recipe(gradcomp.TernGrad),
    "QSGD": Recipe(gradcomp.QSGD),
    "QDiff": Recipe(gradcomp.QDiff, takes_momentum=True),
    "OneBit": Recipe(gradcomp.OneBit),
    "ScaledSign": Recipe(gradcomp.ScaledSign),
    "SignSGD": Recipe(gradcomp.SignSGD, rate=1e-3, momentum=0),
    "Signum": Recipe(gradcomp.Signum, rate=1e-3, takes_momentum=True),
    "Dynamic8Bit": Recipe(gradcomp.Dynamic8Bit),
    "FP16": Recipe(gradcomp.FP16),
    "BF16": Recipe(gradcomp.BF16),
    "PowerSGD": Recipe(gradcomp.PowerSGD),
    "Atomo": Recipe(gradcomp.Atomo),
    # Its own warm-up is longer than the run.
    "GradiVeQ": Recipe(partial(gradcomp.GradiVeQ, warmup_steps=200)),
    "DoubleSqueeze(TernGrad)": Recipe(lambda: gradcomp.DoubleSqueeze(gradcomp.TernGrad())),
    "EntireModel(TopK), 0.1%": Recipe(lambda: gradcomp.EntireModel(gradcomp.TopK(0.001))),
}
# Top-k of each rank's momentum, which is Est-K without its prediction.
_UNPREDICTED = partial(gradcomp.DGC, masking=False, warmup_steps=0)
COMPARED = {
    "TopK, 0.1%": Recipe(partial(gradcomp.TopK, 0.001)),
    # On 8 ranks ScaledSign is sharded, which makes it DoubleSqueeze with the paper's codec.
    "ScaledSign, no compensation": Recipe(Uncompensated),
    "TopK, 0.1% of every tensor": Recipe(partial(gradcomp.TopK, 0.001, min_numel=0)),
    "Dense, momentum 0.99": slowly(gradcomp.Dense, takes_momentum=False),
    "QDiff, momentum 0.99": slowly(gradcomp.QDiff),
    "EstK, 1%, momentum 0.99": slowly(gradcomp.EstK),
    "Top-k, 2%, momentum 0.99": slowly(partial(_UNPREDICTED, 0.02)),
}
RECIPES = DEFAULTS | COMPARED
