"""One rank's state, keyed by tensor name.

A step writes new state beside the old, and taking the step swaps the two. Dropping it costs
nothing, whichever bucket turned out to hold an overflow.
"""

from collections import defaultdict
from collections.abc import Collection

import torch

from gradcomp import ops
from gradcomp.checkpoint import Pieces
from gradcomp.engine.memory import allocate_state
from gradcomp.segments import Layout, Segments, State


class Store:
    def __init__(self, pieces: Pieces | None = None) -> None:
        self._loose: Pieces = pieces or {}  # state that no current bucket has asked for
        self._bound: dict[tuple[Layout, str], State] = {}
        self._written: dict[tuple[Layout, str], bool] = {}  # and whether it is scaled

    def state(self, layout: Layout, piece: str, scaled: bool = True, written: bool = True) -> State:
        """The piece for a bucket, with the contract of `StateOf`."""
        key = layout, piece
        if key not in self._bound:
            old, new = allocate_state(layout), allocate_state(layout)
            for name, tensor in zip(layout.names, old.tensors):
                known = self._loose.get(name, {}).pop(piece, None)
                # After a change of settings, such as PowerSGD's rank, it can be of another shape.
                if known is None or known.shape != tensor.shape:
                    tensor.zero_()
                else:
                    tensor.copy_(known)
            if layout.adjoining:  # of which a rank may write only its shard
                torch._foreach_zero_(new.tensors)
            self._bound[key] = State(old, new)
        if written:
            self._written[key] = scaled
        return self._bound[key]

    def written(self) -> set[str]:
        """The tensors that have new state waiting."""
        return {name for layout, _ in self._written for name in layout.names}

    def commit(self, unused: Collection[str], rescale: float) -> None:
        for key, scaled in self._written.items():
            layout, (old, new) = key[0], self._bound[key]
            for tensor in new.tensors if scaled and rescale != 1 else ():
                tensor.mul_(rescale)
            if unused:
                for name, before, after in zip(layout.names, old.tensors, new.tensors):
                    if name in unused:
                        after.copy_(before)
            self._bound[key] = State(new, old)
        self._written.clear()

    def drop(self) -> None:
        self._written.clear()

    def pieces(self) -> Pieces:
        """The committed state, not copied."""
        pieces = {name: dict(held) for name, held in self._loose.items() if held}
        for (layout, piece), state in self._bound.copy().items():  # another thread may add to it
            for name, tensor in zip(layout.names, state.old.tensors):
                pieces.setdefault(name, {})[piece] = tensor
        return pieces

    def nbytes(self) -> int:
        spare = sum(t.nbytes for state in self._bound.copy().values() for t in state.new.tensors)
        return spare + sum(t.nbytes for held in self.pieces().values() for t in held.values())

    def residual_squares(self) -> dict[str, float]:
        squares: dict[str, float] = defaultdict(float)
        for name, held in self.pieces().items():
            for piece, tensor in held.items():
                if piece.endswith("residual"):
                    squares[name] += float(ops.sum_squares(Segments.of([tensor])))
        return squares
