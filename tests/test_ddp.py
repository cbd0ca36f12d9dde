"""Every scenario on DDP, and the trainers, under torchrun."""

from tests.suites import Launch, each_scenario

ALL = Launch("ddp", "all", "torchrun", 3)


@each_scenario(ALL, ALL.resumed(), Launch("trainers", "own", "torchrun", 2))
def test_scenario(launch, label):
    launch.check(label)
