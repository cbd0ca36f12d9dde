"""Gradient compression for data-parallel PyTorch training."""

import pkgutil

# Python started in a clone finds the sources first, and the compiled kernels where pip put them.
__path__ = pkgutil.extend_path(__path__, __name__)

from gradcomp import transports
from gradcomp.integrations.average import average_
from gradcomp.methods import DGC, Dense, Method, TopK
from gradcomp.stats import LayerStats, Stats

__all__ = ["DGC", "Dense", "LayerStats", "Method", "Stats", "TopK", "average_", "transports"]
