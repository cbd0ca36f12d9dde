"""Keeps an exchange in order across several CUDA streams."""

import contextlib
from collections.abc import Iterable, Iterator

import torch


class Streams:
    """A gradient's hook runs on the stream that made it, and so does any bucket that it starts."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._seen: dict[torch.device, set[torch.cuda.Stream]] = {
            device: set() for device in devices if device.type == "cuda"
        }

    def join(self) -> None:
        """Makes the current streams wait for all that were current at an earlier call."""
        for device, seen in self._seen.items():
            current = torch.cuda.current_stream(device)
            seen.add(current)
            for other in seen - {current}:
                current.wait_stream(other)


class SideStreams:
    """For work on another thread, whose waits must not hold up training's own streams."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._streams = [torch.cuda.Stream(each) for each in set(devices) if each.type == "cuda"]

    def follow_current(self) -> None:
        for stream in self._streams:
            stream.wait_stream(torch.cuda.current_stream(stream.device))

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """What was queued within it is finished at its end, so any stream may read the results."""
        with contextlib.ExitStack() as entered:
            for stream in self._streams:
                entered.enter_context(torch.cuda.stream(stream))
                entered.callback(stream.synchronize)
            yield
