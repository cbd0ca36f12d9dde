"""The methods: what each sends, and how it reads what comes back."""

from gradcomp.methods.atomo import Atomo
from gradcomp.methods.base import Method
from gradcomp.methods.codec import Codec
from gradcomp.methods.dense import Dense
from gradcomp.methods.dgc import DGC
from gradcomp.methods.double_squeeze import DoubleSqueeze
from gradcomp.methods.dynamic8bit import Dynamic8Bit
from gradcomp.methods.entire_model import EntireModel
from gradcomp.methods.estk import EstK
from gradcomp.methods.gradiveq import GradiVeQ
from gradcomp.methods.halves import BF16, FP16
from gradcomp.methods.hierarchical import Hierarchical
from gradcomp.methods.onebit import OneBit
from gradcomp.methods.per_layer import PerLayer
from gradcomp.methods.powersgd import PowerSGD
from gradcomp.methods.qdiff import QDiff
from gradcomp.methods.qsgd import QSGD
from gradcomp.methods.randomk import RandomK
from gradcomp.methods.scaled_sign import ScaledSign
from gradcomp.methods.signsgd import SignSGD, Signum
from gradcomp.methods.terngrad import TernGrad
from gradcomp.methods.threelc import ThreeLC
from gradcomp.methods.threshold import Threshold
from gradcomp.methods.topk import TopK
from gradcomp.methods.unbiased_sparse import UnbiasedSparse

__all__ = [
    "BF16",
    "DGC",
    "FP16",
    "QSGD",
    "Atomo",
    "Codec",
    "Dense",
    "DoubleSqueeze",
    "Dynamic8Bit",
    "EntireModel",
    "EstK",
    "GradiVeQ",
    "Hierarchical",
    "Method",
    "OneBit",
    "PerLayer",
    "PowerSGD",
    "QDiff",
    "RandomK",
    "ScaledSign",
    "SignSGD",
    "Signum",
    "TernGrad",
    "ThreeLC",
    "Threshold",
    "TopK",
    "UnbiasedSparse",
]
