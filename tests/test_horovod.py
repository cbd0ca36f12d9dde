"""Every scenario on real Horovod ranks."""

import json

from tests.launch import ISOLATED, launch
from tests.suites import Launch, each_scenario

USUAL = Launch("horovod", "usual", "horovod-mpi", 2)
MANY = Launch("horovod", "many", "horovod-gloo", 3)
ALONE = [Launch("horovod", "alone", launcher, 1) for launcher in ("horovod-gloo", "horovod-mpi")]


@each_scenario(USUAL, USUAL.resumed(), MANY, *ALONE)
def test_scenario(launch, label):
    launch.check(label)


def test_reported_traffic_agrees_with_the_interface_at_8_ranks():
    status, output = launch("horovod-gloo", 8, "-m", "tests.scenarios.traffic", prefix=ISOLATED)
    assert status == 0, output
    (line,) = [line for line in output.splitlines() if "traffic " in line]
    for case, (reported, counted) in json.loads(line.split("traffic ")[1]).items():
        # The interface also sees TCP's headers and Horovod's negotiation.
        assert reported <= counted <= 1.1 * reported, case
