"""The methods: what each sends, and how it reads what comes back."""

from gradcomp.methods.base import Method
from gradcomp.methods.codec import Codec
from gradcomp.methods.dense import Dense
from gradcomp.methods.dgc import DGC
from gradcomp.methods.halves import BF16, FP16
from gradcomp.methods.hierarchical import Hierarchical
from gradcomp.methods.onebit import OneBit
from gradcomp.methods.per_layer import PerLayer
from gradcomp.methods.powersgd import PowerSGD
from gradcomp.methods.qsgd import QSGD
from gradcomp.methods.randomk import RandomK
from gradcomp.methods.scaled_sign import ScaledSign
from gradcomp.methods.signsgd import SignSGD, Signum
from gradcomp.methods.terngrad import TernGrad
from gradcomp.methods.threshold import Threshold
from gradcomp.methods.topk import TopK

__all__ = [
    "BF16",
    "DGC",
    "FP16",
    "QSGD",
    "Codec",
    "Dense",
    "Hierarchical",
    "Method",
    "OneBit",
    "PerLayer",
    "PowerSGD",
    "RandomK",
    "ScaledSign",
    "SignSGD",
    "Signum",
    "TernGrad",
    "Threshold",
    "TopK",
]
