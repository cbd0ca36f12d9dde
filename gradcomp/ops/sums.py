"""Weighted sums of whole buckets, such as a model and its neighbours'."""

import ctypes
import itertools
from array import array
from collections.abc import Sequence

from gradcomp.ops import backend
from gradcomp.ops.reference import dense as reference
from gradcomp.segments import Segments

Terms = Sequence[tuple[float, Segments]]
Assignment = tuple[Segments, Terms]


class _Term(ctypes.Structure):
    """As in csrc/common/term.h."""

    _fields_ = (
        ("weight", ctypes.c_double),
        ("is_output", ctypes.c_int32),
        ("is_wide", ctypes.c_int32),
    )


def combine(*assignments: Assignment) -> None:
    """Overwrites each output in turn with the sum of its weighted terms, in one pass over memory.

    Terms are added in order, in the type of state, and may be earlier outputs or their own.
    Operands are of that type or the layout's, and either share all their memory or none.
    """
    if not assignments:
        return
    layout, operands = assignments[0][0].layout, []
    for output, terms in assignments:
        operands += [(weight, False, term) for weight, term in terms] + [(1.0, True, output)]
    for *_, operand in operands:
        fits = (operand.layout.sizes, operand.layout.device) == (layout.sizes, layout.device)
        if not fits or operand.dtype not in (layout.dtype, layout.state_dtype):
            raise ValueError("the operands of a sum must be of one layout")
    if kernels := backend.kernels_for(layout):
        listed = (_Term * len(operands))(
            *(_Term(weight, out, each.dtype is not layout.dtype) for weight, out, each in operands)
        )
        by_segment = zip(*(operand.pointers for *_, operand in operands))
        addresses = array("Q", itertools.chain.from_iterable(by_segment))
        table = layout.derived(backend.sizes_table)
        kernels.combine(table, ctypes.addressof(listed), len(listed), addresses.buffer_info()[0])
    else:
        reference.combine(assignments)
