"""Gradient compression for data-parallel PyTorch training."""

from gradcomp import transports
from gradcomp.integrations.average import average_
from gradcomp.methods import DGC, Dense, Method, TopK
from gradcomp.stats import LayerStats, Stats

__all__ = ["DGC", "Dense", "LayerStats", "Method", "Stats", "TopK", "average_", "transports"]
