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
    Atomo,
    Codec,
    Dense,
    DoubleSqueeze,
    Dynamic8Bit,
    EntireModel,
    EstK,
    GradiVeQ,
    Hierarchical,
    Method,
    OneBit,
    PerLayer,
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
from gradcomp.schemes import DCD, DPSGD, Choco, DeepSqueeze, DelayedAveraging, Topology
from gradcomp.stats import LayerStats, Stats

__all__ = [
    "BF16",
    "DCD",
    "DGC",
    "DPSGD",
    "FP16",
    "QSGD",
    "Atomo",
    "Auto",
    "Choco",
    "Codec",
    "DeepSqueeze",
    "DelayedAveraging",
    "Dense",
    "DistributedOptimizer",
    "DoubleSqueeze",
    "Dynamic8Bit",
    "EntireModel",
    "EstK",
    "GradiVeQ",
    "Hierarchical",
    "LayerStats",
    "Method",
    "OneBit",
    "PerLayer",
    "PowerSGD",
    "QDiff",
    "RandomK",
    "ScaledSign",
    "SignSGD",
    "Signum",
    "Stats",
    "TernGrad",
    "ThreeLC",
    "Threshold",
    "TopK",
    "Topology",
    "UnbiasedSparse",
    "average_",
    "broadcast_parameters",
    "register_ddp_hook",
    "register_trainer",
    "transports",
]
