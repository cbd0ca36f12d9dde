"""The packed rules."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gradcomp.ops.feedback import Feedback
from gradcomp.ops.packing import TILE, Packing
from gradcomp.ops.reference import bits, codebooks
from gradcomp.ops.reference.common import LEAST_SCALE, accumulate, divide, draw, random_key, write
from gradcomp.segments import Segments

_BFLOAT16_MAX = torch.finfo(torch.bfloat16).max


def pack(
    gradients: Segments, feedback: Feedback, packing: Packing, key: int, payload: Tensor
) -> None:
    layout = gradients.layout
    parts, rows = payload.split(list(packing.sizes(layout))), packing.row_lengths(layout)
    for i, (waiting, residual, _) in enumerate(accumulate(gradients, feedback)):
        if not len(waiting):
            continue
        if packing.rule in ("ternary", "levels", "tree"):
            own_key = random_key(key, layout.keys[i]) if residual is None else None
            header, codes = _levels(waiting, packing, own_key)
        elif packing.rule == "gaussian":
            header = _sign_header(waiting.view(-1, rows[i]), packing)
            deviation = header[: waiting.itemsize].view(waiting.dtype)
            codes = codebooks.gaussian_codes(waiting, deviation, packing.bits)
        elif packing.rule == "threshold":
            header = _nan_unless_finite(waiting.abs().max().view(1), 0.0)
            codes = (waiting > packing.parameter).int() - 2 * (waiting < -packing.parameter).int()
        elif packing.bits == 1:
            header = _sign_header(waiting.view(-1, rows[i]), packing)
            codes = (waiting <= 0 if packing.rule == "vote" and key & 1 else waiting < 0).int()
        else:
            header, codes = _halves(waiting, scaled=packing.rule == "float16")
        data = torch.cat([bits.pack_codes(codes, packing.bits), header.view(torch.uint8)])
        parts[i].zero_()[: len(data)] = data
        if residual is not None:
            residual.copy_(waiting + _decode(parts[i], waiting, rows[i], packing, -1.0))


def unpack_mean(
    payloads: Tensor,
    peers: int,
    packing: Packing,
    output: Segments,
    divisor: float,
    scale: Sequence[float],
    status: Tensor,
) -> None:
    layout, votes = output.layout, packing.rule == "vote"
    parts = [each.split(list(packing.sizes(layout))) for each in payloads.tensor_split(peers)]
    for i, (tensor, row) in enumerate(zip(output.flat(), packing.row_lengths(layout))):
        total = torch.zeros_like(tensor, dtype=layout.state_dtype)
        for theirs in parts if len(tensor) else ():
            total += _decode(theirs[i], total, row, packing, 1.0 if votes else scale[i] / divisor)
        if votes:
            total = (total.sign() * (scale[i] * peers / divisor)).where(~total.isnan(), total)
        write(tensor, total, status)


def _levels(values: Tensor, packing: Packing, key: int | None) -> tuple[Tensor, Tensor]:
    if not packing.scales_tiles:
        largest = values.abs().max().double().view(1)
        limit = packing.parameter * (values.double().square().sum() / values.count_nonzero()).sqrt()
        largest = limit.where((limit > 0) & (limit < largest), largest) * packing.stretch
    else:
        largest = _tiles(values).abs().amax(1)
    scales = largest.clamp(min=LEAST_SCALE[values.dtype]).where(largest != 0, 0)
    scales = _nan_unless_finite(largest, scales).to(values.dtype)
    top = _top(packing)
    factors = _spread((scales.new_full((), top) / scales).where(scales > 0, 0), values, packing)
    if packing.rule == "tree":
        return scales, codebooks.tree_codes(values * factors)
    draws = 1 << 31 if key is None else draw(key, len(values), values.device)
    fixed = ((values * factors).nan_to_num(top).clamp(-top, top) * 2.0**23).int()
    return scales, (fixed + (draws >> 9)).int() >> 23


def _sign_header(rows: Tensor, packing: Packing) -> Tensor:
    live = (rows != 0).any(1)
    if packing.rule == "gaussian":
        squares = rows.double().square().sum(1)
        live &= ~(squares * 1024 * len(rows) < squares.sum())
    by_row = packing.has_row_means(rows.shape[1])
    groups = rows.double() if by_row else rows.double().view(1, -1)
    count = rows.shape[1] * (torch.ones_like(live) if by_row else live).sum() // len(groups)
    if packing.rule == "two_means":
        below = groups < 0
        negatives = below.sum(1)
        positive = groups.where(~below, 0).sum(1) / (count - negatives).clamp(min=1)
        negative = groups.where(below, 0).sum(1) / negatives.clamp(min=1)
    elif packing.rule == "vote":
        positive = _nan_unless_finite(groups.abs().amax(1), 1.0)
        negative = -positive
    elif packing.rule == "gaussian":
        positive = (groups.square().sum(1) / count.clamp(min=1)).sqrt()
        negative = -positive
    else:
        positive = groups.abs().sum(1) / count.clamp(min=1)
        negative = -positive
    levels = torch.stack([positive, negative], 1).to(rows.dtype).flatten().view(torch.uint8)
    return levels if by_row else torch.cat([levels, bits.to_bytes(live.byte())])


def _halves(values: Tensor, scaled: bool) -> tuple[Tensor, Tensor]:
    scales, each = values[:0], values.new_full((), -1)
    if scaled:
        magnitudes = _tiles(values).abs().double()
        largest, least = magnitudes.amax(1), magnitudes.where(magnitudes != 0, torch.inf).amin(1)
        power = (largest / largest.frexp().mantissa * 2.0**-15).clamp(LEAST_SCALE[values.dtype])
        wide = -power if values.dtype is torch.float64 else -1.0
        power = power.where(least >= power * 2.0**-17, wide).where(largest != 0, 1)
        scales = _nan_unless_finite(largest, power).to(values.dtype)
        each = scales.repeat_interleave(TILE)[: len(values)]
    floats = (values * each.abs().reciprocal()).float()
    coarse = floats.clamp(-_BFLOAT16_MAX, _BFLOAT16_MAX).where(floats.isfinite(), floats).bfloat16()
    return scales, coarse.view(torch.int16).where(each < 0, floats.half().view(torch.int16)).int()


def _decode(part: Tensor, like: Tensor, row: int, packing: Packing, weight: float) -> Tensor:
    count, rule = len(like), packing.rule
    data, header = part.tensor_split([packing.code_bytes(count)])
    codes = bits.unpack_codes(data, count, packing.bits)
    has_flags = packing.lacks_zero and not packing.has_row_means(row)
    scale_bytes = 2 * like.itemsize if has_flags else len(header) // like.itemsize * like.itemsize
    scales = (
        like.new_full((1,), -1)
        if rule == "bfloat16"
        else header[:scale_bytes].clone().view(like.dtype)
    )
    if rule in ("ternary", "levels"):
        return codes * _spread(divide(scales, _top(packing)) * weight, like, packing)
    if rule == "tree":
        return codebooks.tree_values(codes.to(like.dtype)) * (scales * weight)
    if rule == "threshold":
        return codes.clamp(min=-1) * ((scales + packing.parameter) * weight)
    if packing.lacks_zero:
        levels = (scales * weight).view(-1, 2)
        if has_flags:
            live = bits.to_bits(header[scale_bytes:], 8)[: count // row]
            levels = levels.where(live.bool().unsqueeze(1), 0)
        signs = levels[:, 1:].where(codes.view(-1, row) < 0, levels[:, :1]).flatten()
        if rule == "gaussian":
            return signs * codebooks.gaussian_magnitudes(codes, packing.bits, like)
        return signs
    halves, each = codes.short(), _spread(scales, like, packing)
    values = halves.view(torch.bfloat16).float().where(each < 0, halves.view(torch.float16).float())
    return values * (each.abs() * weight)


def _top(packing: Packing) -> int:
    return 1 if packing.rule == "tree" else (1 << packing.bits - 1) - 1


def _tiles(values: Tensor) -> Tensor:
    return torch.nn.functional.pad(values, (0, -len(values) % TILE)).view(-1, TILE)


def _spread(scales: Tensor, like: Tensor, packing: Packing) -> Tensor:
    return scales.repeat_interleave(TILE)[: len(like)] if packing.scales_tiles else scales


def _nan_unless_finite(tested: Tensor, value: Tensor | float) -> Tensor:
    return torch.full_like(tested, torch.nan).where(~tested.isfinite(), value)
