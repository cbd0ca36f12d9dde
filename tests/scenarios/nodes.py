"""Hierarchical on each transport in turn, on four ranks in two network namespaces.

Run as root of a new user and network namespace, with a folder, it builds that network and starts
mpirun. Rank 0 prints what was reported, and what the link between the nodes has counted.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

ADDRESSES = "10.7.0.1", "10.7.0.2"
NODES = 0, 1, 0, 1  # each rank's; not in runs, which a guess from the rank would need
SHAPE, STEPS = (2048, 1024), 3


def build_and_launch():
    from tests.launch import MPIRUN

    holder = ["unshare", "--net", "--uts", "sh", "-c", "hostname other; echo; exec cat"]
    with subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        enter = [[], ["nsenter", "--net", "--uts", f"--target={other.pid}"]]
        pair = f"ip link add link0 type veth peer name link0 netns {other.pid}"
        subprocess.run(pair.split(), check=True)
        for prefix, address in zip(enter, ADDRESSES):
            up = f"ip addr add {address}/24 dev link0 && ip link set link0 up && ip link set lo up"
            subprocess.run([*prefix, "sh", "-c", up], check=True)
        # mpirun reaches the other node as it would over ssh.
        agent = Path(sys.argv[1], "enter")
        agent.write_text(f'#!/bin/sh\nshift\nexec {" ".join(enter[1])} sh -c "$*"\n')
        agent.chmod(0o755)
        options = ["--mca", "plm_rsh_agent", agent, "--mca", "btl", "tcp,self", "--map-by", "node"]
        hosts = ",".join(f"{address}:2" for address in ADDRESSES)
        worker = [sys.executable, "-m", "tests.scenarios.nodes"]
        return subprocess.call([*MPIRUN, *options, "--host", hosts, "-np", "4", *worker])


def link_bytes(world):
    world.gather("a barrier")
    (line,) = [line for line in Path("/proc/net/dev").read_text().splitlines() if "link0:" in line]
    world.gather("a barrier")
    counters = line.split(":")[1].split()
    return int(counters[0]) + int(counters[8])


def work():
    import horovod.torch as hvd
    import torch
    import torch.distributed as dist

    import gradcomp
    from tests.scenarios.world import World, assert_same, averaged, noise

    def node_mean(node, step):
        return sum(noise([SHAPE], rank, step)[0] / 2 for rank in range(4) if NODES[rank] == node)

    def as_a_node(transport):
        method = gradcomp.TopK(0.05)
        return [averaged(node_mean(transport.rank, n), method, transport) for n in range(STEPS)]

    torch.set_num_threads(1)
    transports = gradcomp.transports
    mpi = transports.MPI()
    os.environ["GLOO_SOCKET_IFNAME"] = "link0"
    dist.init_process_group("gloo", f"tcp://{ADDRESSES[0]}:29500", rank=mpi.rank, world_size=4)
    expected, found = transports.run_in_threads(2, as_a_node)[0], {}
    for make in (transports.MPI, transports.TorchDistributed, transports.Horovod):
        if make is transports.Horovod:  # last, since its own messages never stop
            hvd.init()
        world, method = World(make()), gradcomp.Hierarchical(gradcomp.TopK(0.05))
        before = link_bytes(world)
        for step in range(STEPS):
            result = averaged(*noise([SHAPE], world.rank, step), method, world.transport)
            assert_same(result, expected[step])
        counted = link_bytes(world) - before
        reported = sum(world.gather(method.stats().wire_bytes))
        found[make.__name__] = reported, counted, method.stats().gradient_bytes
    if mpi.rank == 0:
        print("traffic", json.dumps(found))


if __name__ == "__main__":
    sys.exit(work() if "OMPI_COMM_WORLD_RANK" in os.environ else build_and_launch())
