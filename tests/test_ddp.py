"""Every scenario on DDP, and the trainers, under torchrun."""

from tests.suites import Launch, each_scenario

USUAL = Launch("ddp", "usual", "torchrun", 2)
MANY = Launch("ddp", "many", "torchrun", 3)


@each_scenario(USUAL, USUAL.resumed(), MANY, Launch("trainers", "own", "torchrun", 2))
def test_scenario(launch, label):
    launch.check(label)
