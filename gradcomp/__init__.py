"""Gradient compression for data-parallel PyTorch training."""

import pkgutil

# Python started in a clone finds the sources first, and the compiled kernels where pip put them.
__path__ = pkgutil.extend_path(__path__, __name__)

from gradcomp import transports
from gradcomp.integrations.average import average_
from gradcomp.methods import (
    BF16,
    DGC,
    FP16,
    QSGD,
    Codec,
    Dense,
    Method,
    OneBit,
    PerLayer,
    PowerSGD,
    RandomK,
    ScaledSign,
    SignSGD,
    Signum,
    TernGrad,
    Threshold,
    TopK,
)
from gradcomp.stats import LayerStats, Stats

__all__ = [
    "BF16",
    "DGC",
    "FP16",
    "QSGD",
    "Codec",
    "Dense",
    "LayerStats",
    "Method",
    "OneBit",
    "PerLayer",
    "PowerSGD",
    "RandomK",
    "ScaledSign",
    "SignSGD",
    "Signum",
    "Stats",
    "TernGrad",
    "Threshold",
    "TopK",
    "average_",
    "transports",
]
