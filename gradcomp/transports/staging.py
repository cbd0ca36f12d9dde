"""For networks that cannot read a GPU's memory."""

import torch
from torch import Tensor


def on_host(payload: Tensor) -> Tensor:
    """A CPU tensor as it is, and any other as a finished copy in pinned memory."""
    if payload.is_cpu:
        return payload
    return torch.empty_like(payload, device="cpu", pin_memory=True).copy_(payload)
