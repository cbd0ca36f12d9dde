"""Gradient compression for data-parallel PyTorch training."""

import pkgutil

# Python started in a clone finds the sources first, and the compiled kernels where pip put them.
__path__ = pkgutil.extend_path(__path__, __name__)

from gradcomp import transports
from gradcomp.integrations.average import average_
from gradcomp.integrations.broadcast import broadcast_parameters
from gradcomp.integrations.ddp import register_ddp_hook
from gradcomp.integrations.optimizer import DistributedOptimizer
from gradcomp.integrations.trainers import register_trainer
from gradcomp.methods import (
    BF16,
    DGC,
    FP16,
    QSGD,
    Codec,
    Dense,
    Hierarchical,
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
    "DistributedOptimizer",
    "Hierarchical",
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
    "broadcast_parameters",
    "register_ddp_hook",
    "register_trainer",
    "transports",
]
