"""Every scenario on gradcomp.DistributedOptimizer, under mpirun."""

import pytest

from tests.launch import launch
from tests.suites import Launch, each_scenario

ALL = Launch("mpi", "all", "mpirun", 2)
PREAMBLE = """
import sys, torch, gradcomp
from mpi4py import MPI
transport = gradcomp.transports.MPI()
"""


@each_scenario(ALL, ALL.resumed(), Launch("mpi", "many", "mpirun", 8))
def test_scenario(launch, label):
    launch.check(label)


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        ("raise KeyError('a bad batch')", "KeyError: 'a bad batch'"),
        ("sys.exit()", "rank 1 has exited, while rank 0 waits for it"),
        ("sys.exit(MPI.Finalize())", "rank 1 has exited, while rank 0 waits for it"),
    ],
)
def test_a_rank_that_ends_early_ends_the_job(ending, cause):
    program = f"""{PREAMBLE}
method = gradcomp.TopK()
for step in range(3):
    if (step, transport.rank) == (2, 1):
        {ending}
    gradcomp.average_([torch.ones(10_000)], method)
"""
    status, output = launch("mpirun", 2, "-c", program, timeout=100)
    assert status != 0 and "killed after" not in output and cause in output, output


def test_a_message_may_pass_the_largest_count():
    program = f"""{PREAMBLE}
count, sender = 2**31 + 8, transport.rank == 0
payload = torch.empty(count * sender, dtype=torch.uint8)
marks = [0, 2**30 - 1, 2**30, 2**31 - 1, 2**31, count - 1]
if sender:
    payload[marks] = torch.arange(1, 7, dtype=torch.uint8)
result = transport.alltoall(payload, [0, len(payload)], [count * (not sender), 0], "long").wait()
assert sender or result[marks].tolist() == [1, 2, 3, 4, 5, 6]
"""
    status, output = launch("mpirun", 2, "-c", program, timeout=200)
    assert status == 0, output


@pytest.mark.parametrize("ending", ["pass", "MPI.Finalize()"])
def test_ranks_may_end_with_exchanges_in_flight(ending):
    program = f"""{PREAMBLE}
import time
schemes = [
    make(torch.optim.SGD([torch.ones(500, 500, requires_grad=True)], 0.1))
    for make in (
        lambda inner: gradcomp.DelayedAveraging(inner, 3, 1, gradcomp.PowerSGD()),
        lambda inner: gradcomp.DPSGD(inner, overlap=True),
    )
]
for step in range(4):
    time.sleep(0.5 * (step == 3 and transport.rank == 0))
    for scheme in schemes:
        scheme.step()
if transport.rank == 0:
    assert all(scheme.state_dict()["gradcomp"] for scheme in schemes)
{ending}
"""
    status, output = launch("mpirun", 2, "-c", program, timeout=60)
    assert status == 0, output
