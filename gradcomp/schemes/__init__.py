"""Ways of training that change when, or with whom, ranks talk."""

from gradcomp.schemes.choco import Choco
from gradcomp.schemes.dcd import DCD
from gradcomp.schemes.deep_squeeze import DeepSqueeze
from gradcomp.schemes.delayed import DelayedAveraging
from gradcomp.schemes.dpsgd import DPSGD
from gradcomp.schemes.topology import Topology

__all__ = ["DCD", "DPSGD", "Choco", "DeepSqueeze", "DelayedAveraging", "Topology"]
