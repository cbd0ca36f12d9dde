"""One selection or scale for the whole model (Dutta et al., 2020)."""

from __future__ import annotations

import dataclasses
import functools
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from gradcomp import ops
from gradcomp.methods import arguments
from gradcomp.methods.base import Method, Options
from gradcomp.methods.coded import Coded
from gradcomp.methods.exchanges import call_key, encode
from gradcomp.methods.nesting import Wrapper, answer_rounds
from gradcomp.methods.vector import Vector
from gradcomp.protocol import Context, Exchange, Momentum, Round, Rounds, Route
from gradcomp.segments import MAX_NUMEL, Slot

if TYPE_CHECKING:
    from typing_extensions import Unpack


class EntireModel(Wrapper):
    """Runs `inner` on all tensors of a type as one vector, which must wait for all of backward.

    Args:
        inner: A method that needs no shapes.
        both_ways: Whether the mean is then compressed again, as a server's reply would be.
    """

    def __init__(self, inner: Method, both_ways: bool = False, **options: Unpack[Options]) -> None:
        super().__init__(inner, **options)
        self.both_ways = arguments.flag("both_ways", both_ways)
        if inner.needs_shapes:
            raise ValueError(
                f"EntireModel makes one vector, and {inner!r} needs each tensor's shape"
            )
        if both_ways and not isinstance(inner, Coded):
            raise ValueError(f"both_ways needs a codec, such as gradcomp.TopK(), not {inner!r}")

    @property
    def pipelines(self) -> bool:  # type: ignore[override]
        return not self.both_ways

    def survey(self, slots: Sequence[Slot]) -> dict[str, object]:
        totals: Counter[tuple[torch.dtype, torch.device]] = Counter()
        for slot in filter(self.is_inseparable, slots):
            totals[slot.dtype, slot.device] += slot.numel
        if (largest := max(totals.values(), default=0)) > MAX_NUMEL:
            raise ValueError(f"EntireModel takes {MAX_NUMEL:,} elements at most, not {largest:,}")
        return {}

    def route(self, slot: Slot) -> Route:
        return Method.route(self, slot)

    def is_inseparable(self, slot: Slot) -> bool:
        return slot.numel >= max(1, self.min_numel)

    @property
    def overlaps(self) -> bool:
        return False

    def prepare(self, contexts: Sequence[Context]) -> None:
        if not self.inner.overlaps:
            self.inner.prepare(contexts)

    def exchange(self, context: Context) -> Exchange:
        layout = context.gradients.layout
        vector, ones = layout.derived(Vector), [1.0] * len(layout)
        whole = vector.layout
        flat = context.scratch(layout.numel, layout.dtype)
        ops.flatten(context.gradients, ops.Feedback(ones), ones, flat)
        inner = dataclasses.replace(
            context,
            gradients=whole.parts(flat),
            state=lambda piece, layout=whole, **use: vector.state(context, piece, layout, **use),
            optimizer_momentum=functools.partial(_one_momentum, context),
            unused=frozenset(),
        )
        yield from answer_rounds(self.inner.route(whole.slots[0])(inner), _without_shares)
        if self.both_ways:
            self._compress_again(inner)
        context.applied_momentum = [*inner.applied_momentum] * len(layout)
        context.voted = inner.voted
        ops.unflatten(flat, context.gradients, 1, context.status)

    def _compress_again(self, context: Context) -> None:
        """Every rank plays the server, with the same draws and the same residual."""
        method, mean = self.inner, context.gradients
        assert isinstance(method, Coded)
        is_dense = context.step < method.warmup_steps or mean.layout.numel < method.min_numel
        # The sharded exchange has a second encoding already.
        if is_dense or method.is_sharded(context.gradients.layout, context.size):
            return
        coder, scale = method.coder(mean.layout), context.loss_scale()
        kept = context.state("mean residual") if method.error_feedback else None
        coder = coder if kept else coder.for_means()
        key = call_key(method.seed, context.step) & ~1 | context.step % 2
        payload = encode(context, coder, mean, ops.Feedback([1 / scale], kept), key)
        coder.decode(payload, 1, mean, 1, [scale], context.status)


def _one_momentum(context: Context) -> Sequence[Momentum] | None:
    if (rules := context.optimizer_momentum()) is None:
        return None
    pairs = list(zip(context.gradients.layout.names, rules))
    used = [(name, rule) for name, rule in pairs if name not in context.unused]
    (first, common), *others = used or pairs[:1]
    for name, rule in others:
        if rule != common:
            raise ValueError(
                f"EntireModel needs one momentum for all tensors, but SGD has {common} for "
                f"{first!r} and {rule} for {name!r}"
            )
    return [common]


def _without_shares(request: Round) -> Rounds:
    """They are the vector's, so the tensors' follow their sizes."""
    carried = request.standing_for and dataclasses.replace(request.standing_for, shares=None)
    return (yield dataclasses.replace(request, shares=None, standing_for=carried))
