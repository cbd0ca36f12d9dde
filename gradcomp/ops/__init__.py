"""The primitives. Each checks its arguments, and runs a kernel or its reference."""

from gradcomp.ops import bit_list, entropy, indices, lowrank
from gradcomp.ops.dense import flatten, unflatten
from gradcomp.ops.feedback import Feedback
from gradcomp.ops.packed import pack, unpack_mean
from gradcomp.ops.packing import Packing
from gradcomp.ops.reduce import sum_squares
from gradcomp.ops.sparse import ENTRY_BYTES, Base, add_entries, sample, scatter_mean, select, thin
from gradcomp.ops.sums import Assignment, Terms, combine

__all__ = [
    "ENTRY_BYTES",
    "Assignment",
    "Base",
    "Feedback",
    "Packing",
    "Terms",
    "add_entries",
    "bit_list",
    "combine",
    "entropy",
    "flatten",
    "indices",
    "lowrank",
    "pack",
    "sample",
    "scatter_mean",
    "select",
    "sum_squares",
    "thin",
    "unflatten",
    "unpack_mean",
]
