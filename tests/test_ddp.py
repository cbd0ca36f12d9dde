"""Every scenario on DDP, and the trainers, under torchrun."""

from tests.launch import launch
from tests.suites import Launch, each_scenario

USUAL = Launch("ddp", "usual", "torchrun", 2)
MANY = Launch("ddp", "many", "torchrun", 3)


@each_scenario(USUAL, USUAL.resumed(), MANY, Launch("trainers", "own", "torchrun", 2))
def test_scenario(launch, label):
    launch.check(label)


def test_a_rank_may_exit_straight_after_a_collective():
    """Gloo's threads are made to run late, as they do on a busy machine."""
    program = """
import os, sys, torch, gradcomp
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
torch.distributed.init_process_group("gloo")
method = gradcomp.Dense()
gradcomp.average_(torch.ones(3), method)
sys.setswitchinterval(5)
for thread in set(map(int, os.listdir("/proc/self/task"))) - {os.getpid()}:
    os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))
gradcomp.average_(torch.ones(3), method)
"""
    status, output = launch("torchrun", 2, "-c", program, timeout=100)
    assert status == 0, output
