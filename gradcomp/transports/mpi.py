"""Collectives on mpi4py, built from point-to-point messages.

MPI's own non-blocking ones cannot sum 16-bit floats or count past 2^31, and may add in any order.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from gradcomp.transports.base import Handle, Transport
from gradcomp.transports.launcher import launched_ranks
from gradcomp.transports.sharded_sum import ShardedSum
from gradcomp.transports.staging import on_host, room_on_host

if TYPE_CHECKING:
    from gradcomp.transports.mpi_channel import Channel, Phases


class MPI(Transport):
    """The ranks of an mpi4py communicator; by default all of them.

    Once it is made, an uncaught exception on any rank ends the whole job.
    """

    def __init__(self, comm: Any = None) -> None:
        try:
            from mpi4py import MPI as mpi
        except ImportError as error:
            raise ImportError("mpi4py is missing; run `pip install mpi4py`") from error
        from gradcomp.transports import mpi_channel

        if not mpi.Is_initialized() or mpi.Is_finalized():
            raise RuntimeError("MPI is not initialised, or has been finalised")
        if comm is None:
            comm = mpi.COMM_WORLD
            if comm.size == 1 and (launched := launched_ranks()):
                raise RuntimeError(
                    f"a launcher started several ranks ({launched}), but MPI sees only this one; "
                    "start them with the mpirun of the MPI that mpi4py uses"
                )
        if isinstance(comm, mpi.Comm) and comm == mpi.COMM_NULL:
            raise ValueError(f"rank {mpi.COMM_WORLD.rank} is not in this communicator")
        if not isinstance(comm, mpi.Intracomm):
            raise TypeError(f"comm must be an mpi4py intracommunicator, not {comm!r}")
        mpi_channel.abort_on_uncaught_errors()
        self._comm, self._channels = comm, mpi_channel.Channel
        self._rank, self._size = int(comm.rank), int(comm.size)
        self._own: Channel | None = None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, MPI) and self._comm == other._comm

    def __hash__(self) -> int:
        return hash(self._size)

    @property
    def rank(self) -> int:
        return self._rank

    @property
    def size(self) -> int:
        return self._size

    def private(self) -> Transport:
        return self._on(self._channels(self._comm))

    def for_long_delays(self) -> Transport:
        return self._on(self._channels(self._comm, eager=True))

    def allreduce(self, payload: Tensor, tag: str) -> Handle:
        total = on_host(payload)
        return self._start(self._sum(total), total, payload.device)

    def allgather(self, payload: Tensor, sizes: Sequence[int], tag: str) -> Handle:
        return self._deal([on_host(payload)] * self.size, sizes, payload.device)

    def alltoall(
        self, payload: Tensor, sent: Sequence[int], received: Sequence[int], tag: str
    ) -> Handle:
        return self._deal(on_host(payload).split(list(sent)), received, payload.device)

    def neighbours(
        self, payload: Tensor, peers: Sequence[int], sizes: Sequence[int], room: Tensor, tag: str
    ) -> Handle:
        carried, room = on_host(payload), room_on_host(room)
        outgoing, incoming = ([carried[:0]] * self.size for _ in range(2))
        for peer, place in zip(peers, room.split(list(sizes))):
            outgoing[peer], incoming[peer] = carried, place
        return self._start(iter([(outgoing, incoming)]), room, payload.device)

    def before_closing(self, finish: Callable[[], None]) -> None:
        self._channels.last_calls.append(finish)

    def check_threads(self) -> None:
        if not self._channels.has_helper():
            raise RuntimeError(
                "exchanging in the background needs MPI_THREAD_MULTIPLE, which is mpi4py's "
                "default; leave mpi4py.rc.thread_level alone"
            )

    def _on(self, channel: Channel) -> MPI:
        other = MPI(self._comm)
        other._own = channel
        return other

    def _sum(self, total: Tensor) -> Phases:
        plan = ShardedSum(total, self.rank, self.size)
        yield plan.scatter
        plan.add()
        yield plan.gather

    def _deal(self, parts: Sequence[Tensor], sizes: Sequence[int], device: torch.device) -> Handle:
        result = parts[0].new_empty(sum(sizes), pin_memory=device.type == "cuda")
        places = result.split(list(sizes))
        places[self.rank].copy_(parts[self.rank])
        return self._start(iter([(parts, places)]), result, device)

    def _start(self, phases: Phases, result: Tensor, device: torch.device) -> Handle:
        return (self._own or self._channels.shared(self._comm)).start(phases, result, device)
