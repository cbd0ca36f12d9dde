"""The two ways in which encoded payloads are averaged."""

import functools
import hashlib
from collections.abc import Sequence

import torch
from torch import Tensor

from gradcomp import ops
from gradcomp.methods.coder import Coder
from gradcomp.methods.messages import from_messages, to_message
from gradcomp.methods.shards import Shards
from gradcomp.protocol import (
    DAMAGED,
    AllGather,
    AllToAll,
    Context,
    Exchange,
    Rounds,
    gather_ragged,
    scatter_ragged,
)
from gradcomp.segments import Segments

SHARD_RESIDUAL = "shard residual"


def exchange_gathered(
    context: Context, coder: Coder, feedback: ops.Feedback, scale: Sequence[float], seed: int = 0
) -> Exchange:
    """Every rank decodes every payload, so traffic grows with the number of ranks."""
    gradients, layout = context.gradients, context.gradients.layout
    payload = encode(context, coder, gradients, feedback, key_for(context, seed))
    if coder.varies:
        messages = yield from gather_ragged(to_message(coder, payload, layout))
        payloads = from_messages(context, coder, messages, [layout] * context.size)
    else:
        payloads = yield AllGather(payload, shares=coder.sizes(layout))
    coder.decode(payloads, context.size, gradients, context.divisor, scale, context.status)


def exchange_sharded(
    context: Context, coder: Coder, feedback: ops.Feedback, scale: Sequence[float], seed: int = 0
) -> Exchange:
    """Each rank averages one shard and encodes it again, so traffic stays at two payloads.

    Where the method has error feedback, so has the second encoding.
    """
    shards = context.gradients.layout.derived(Shards, context.size, context.rank)
    pieces, key = shards.cut(context.gradients), functools.partial(key_for, context, seed)
    payload = encode(context, coder, pieces, shards.cut_feedback(feedback), key(stage=1))
    sizes = shards.sum_by_rank(coder.sizes(shards.layout))
    payloads = yield from _scatter(context, coder, payload, shards, sizes)

    if (owned := shards.owned) is None:
        payload = payloads
    else:
        flat, ones = context.scratch(owned.numel, owned.dtype), [1.0] * len(owned)
        mean = owned.parts(flat)
        coder.decode(payloads, context.size, mean, context.size, ones, context.status)
        flat[:1].masked_fill_(context.status >= DAMAGED, torch.nan)  # so that no rank uses it
        kept = feedback.residual and context.state(SHARD_RESIDUAL, owned)
        second = coder if kept else coder.for_means()
        payload = encode(context, second, mean, ops.Feedback(ones, kept), key(stage=2))

    if coder.varies:
        messages = yield from gather_ragged(to_message(coder, payload, owned), relayed=True)
        payloads = from_messages(context, coder, messages, shards.by_owner)
    else:
        payloads = yield AllGather(payload, sizes=sizes, relayed=True)
    divisor = context.divisor / context.size
    coder.decode(payloads, 1, pieces, divisor, shards.spread(scale), context.status)


def gathering_pays(context: Context, share: float) -> bool:
    """Whether payloads of this share of the gradients' bytes move no more than a ring allreduce."""
    return context.size == 1 or context.size * share <= 2


def encode(
    context: Context, coder: Coder, tensors: Segments, feedback: ops.Feedback, key: int
) -> Tensor:
    payload = context.scratch(sum(coder.sizes(tensors.layout)), torch.uint8)
    coder.encode(tensors, feedback, key, payload)
    return payload


def call_key(*numbers: int) -> int:
    return int.from_bytes(hashlib.blake2b(repr(numbers).encode(), digest_size=8).digest(), "little")


def key_for(context: Context, seed: int, stage: int = 1) -> int:
    """Its low bit is the side that zeros take in a vote, which cancels in each pair of ranks and of
    steps. Pairs of steps start on a random side, or a row in use at every other step would drift.
    """
    side = (call_key(seed, context.step // 2) + context.step + context.rank) % 2
    return call_key(seed, context.step, context.rank, stage) & ~1 | side


def _scatter(
    context: Context, coder: Coder, payload: Tensor, shards: Shards, sizes: list[int]
) -> Rounds:
    if coder.varies:
        parts = zip(payload.split(sizes), shards.by_owner)
        messages = yield from scatter_ragged([to_message(coder, *part) for part in parts])
        return from_messages(context, coder, messages, [shards.owned] * context.size)
    shares = shards.sum_by_tensor(coder.sizes(shards.layout))
    received = [sizes[context.rank]] * context.size
    return (yield AllToAll(payload, shares, followed=True, sent=sizes, received=received))
