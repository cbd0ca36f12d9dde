"""Dense within a node, and compressed between nodes."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

import torch

from gradcomp import ops
from gradcomp.methods import arguments
from gradcomp.methods.allreduce import allreduce_gradients
from gradcomp.methods.base import Method, Options
from gradcomp.methods.feedback import no_feedback
from gradcomp.methods.nesting import Wrapper, answer_rounds
from gradcomp.methods.nodes import Nodes
from gradcomp.protocol import Context, Exchange, Route

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Hierarchical(Wrapper):
    """Averages each node's gradients exactly, and runs `inner` with the nodes as its ranks.

    Every rank of a node runs it on the same mean, so only payloads are passed on within the node.

    Args:
        inner: The method between nodes.
        ranks_per_node: Makes a node of each run of so many ranks. None finds the real ones.
    """

    def __init__(
        self, inner: Method, *, ranks_per_node: int | None = None, **options: Unpack[Options]
    ) -> None:
        super().__init__(inner, **options)
        if ranks_per_node is not None:
            ranks_per_node = arguments.count("ranks_per_node", ranks_per_node, least=1)
        self.ranks_per_node = ranks_per_node

    def exchange(self, context: Context) -> Exchange:
        nodes = context.nodes
        if self.ranks_per_node is not None:
            nodes = tuple(rank // self.ranks_per_node for rank in range(context.size))
        route = self.inner.route(context.gradients.layout.slots[0])
        if max(nodes) + 1 == context.size:
            return route(context)
        if max(nodes) == 0:
            return allreduce_gradients(context)
        return _between_nodes(context, Nodes(nodes, context.rank), route)


def _between_nodes(context: Context, nodes: Nodes, route: Route) -> Exchange:
    layout, (feedback, ones) = context.gradients.layout, no_feedback(context)
    flat = context.scratch(layout.numel, layout.dtype)
    # With this weight, the mean over nodes is that over ranks, even if nodes differ in size.
    weight = nodes.count / context.size
    # The largest node's sum could then overflow float16, so that type takes a lower loss scale.
    headroom = nodes.largest * weight if layout.dtype is torch.float16 else 1.0
    ops.flatten(context.gradients, feedback, [weight / headroom] * len(ones), flat)
    flat = (yield from nodes.own.sum(flat)).view(layout.dtype)

    inner = dataclasses.replace(
        context,
        gradients=layout.views(flat),
        rank=nodes.index,
        size=nodes.count,
        nodes=tuple(range(nodes.count)),
        divisor=nodes.count,
        loss_scale=lambda: context.loss_scale() / headroom,
        gain=1.0,
    )
    yield from answer_rounds(route(inner), nodes.perform)
    context.applied_momentum, context.voted = inner.applied_momentum, inner.voted
    divisor = context.divisor / context.size / headroom
    ops.unflatten(flat, context.gradients, divisor, context.status)
