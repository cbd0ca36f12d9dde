"""The two ways in which encoded payloads are averaged."""

import functools
import hashlib
from collections.abc import Generator, Sequence

import torch
from torch import Tensor

from gradcomp import ops
from gradcomp.methods.coder import Coder
from gradcomp.methods.shards import Shards
from gradcomp.protocol import (
    DAMAGED,
    AllGather,
    AllToAll,
    Context,
    Exchange,
    Round,
    gather_ragged,
    scatter_ragged,
)
from gradcomp.segments import Segments

SHARD_RESIDUAL = "shard residual"


def exchange_gathered(
    context: Context, coder: Coder, feedback: ops.Feedback, scale: Sequence[float], seed: int = 0
) -> Exchange:
    """Every rank decodes every payload, so traffic grows with the number of ranks."""
    gradients = context.gradients
    payload = encode(context, coder, gradients, feedback, _key(context, seed, stage=1))
    if coder.has_few_bits_set:
        messages = yield from gather_ragged(ops.bit_list.shorten(payload))
        payloads = _restore(context, messages, [len(payload)] * context.size)
    else:
        payloads = yield AllGather(payload, shares=coder.sizes(gradients.layout))
    coder.decode(payloads, context.size, gradients, context.divisor, scale, context.status)


def exchange_sharded(
    context: Context, coder: Coder, feedback: ops.Feedback, scale: Sequence[float], seed: int = 0
) -> Exchange:
    """Each rank averages one shard and encodes it again, so traffic stays at two payloads.

    Where the method has error feedback, so has the second encoding.
    """
    shards = context.gradients.layout.derived(Shards, context.size, context.rank)
    pieces, key = shards.cut(context.gradients), functools.partial(_key, context, seed)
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
        payload = encode(context, coder.for_means(), mean, ops.Feedback(ones, kept), key(stage=2))

    if coder.has_few_bits_set:
        messages = yield from gather_ragged(ops.bit_list.shorten(payload), relayed=True)
        payloads = _restore(context, messages, sizes)
    else:
        payloads = yield AllGather(payload, sizes=sizes, relayed=True)
    divisor = context.divisor / context.size
    coder.decode(payloads, 1, pieces, divisor, shards.spread(scale), context.status)


def encode(
    context: Context, coder: Coder, tensors: Segments, feedback: ops.Feedback, key: int
) -> Tensor:
    payload = context.scratch(sum(coder.sizes(tensors.layout)), torch.uint8)
    coder.encode(tensors, feedback, key, payload)
    return payload


def call_key(*numbers: int) -> int:
    return int.from_bytes(hashlib.blake2b(repr(numbers).encode(), digest_size=8).digest(), "little")


def _key(context: Context, seed: int, stage: int) -> int:
    """Its low bit is the side that zeros take in a vote, which cancels in each pair of ranks and of
    steps. Pairs of steps start on a random side, or a row in use at every other step would drift.
    """
    side = (call_key(seed, context.step // 2) + context.step + context.rank) % 2
    return call_key(seed, context.step, context.rank, stage) & ~1 | side


def _scatter(
    context: Context, coder: Coder, payload: Tensor, shards: Shards, sizes: list[int]
) -> Generator[Round, Tensor, Tensor]:
    received = [sizes[context.rank]] * context.size
    if coder.has_few_bits_set:
        messages = yield from scatter_ragged(list(map(ops.bit_list.shorten, payload.split(sizes))))
        return _restore(context, messages, received)
    shares = shards.sum_by_tensor(coder.sizes(shards.layout))
    return (yield AllToAll(payload, shares, followed=True, sent=sizes, received=received))


def _restore(context: Context, messages: Sequence[Tensor], sizes: list[int]) -> Tensor:
    payloads = context.scratch(sum(sizes), torch.uint8)
    for message, payload in zip(messages, payloads.split(sizes)):
        ops.bit_list.restore(message, payload, context.status)
    return payloads
