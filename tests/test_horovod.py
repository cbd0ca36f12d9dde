"""Every scenario on real Horovod ranks. One launch runs a whole suite."""

import functools
import json

import pytest

from tests.launch import horovodrun
from tests.scenarios.launched import SUITES

WORLDS = [("kinds", "gloo", 3), ("all", "mpi", 2)]


@pytest.fixture(scope="module")
def check(tmp_path_factory):
    @functools.cache
    def launch(suite, controller, ranks):
        folder = tmp_path_factory.getbasetemp() / f"{controller}-{ranks}"
        folder.mkdir(exist_ok=True)
        _, output = horovodrun(ranks, controller, "tests.scenarios.launched", suite, folder)
        logs = [folder / f"{suite}-{rank}.jsonl" for rank in range(ranks)]
        lines = [log.read_text().splitlines() if log.exists() else [] for log in logs]
        return [dict(map(json.loads, each)) for each in lines], output

    def check(suite, label, controller, ranks):
        results, output = launch(suite, controller, ranks)
        for rank, failures in enumerate(results):
            if label not in failures:
                pytest.fail(f"rank {rank} never finished this:\n{output[-3000:]}", pytrace=False)
            assert failures[label] is None, f"on rank {rank}:\n{failures[label]}"

    return check


@pytest.mark.parametrize(
    ("suite", "controller", "ranks", "label"),
    [(*world, label) for world in WORLDS for label in SUITES[world[0]]],
)
def test_scenario(check, suite, label, controller, ranks):
    check(suite, label, controller, ranks)


@pytest.mark.parametrize(
    ("suite", "controller", "ranks", "label"),
    [(*world, label) for world in WORLDS for label in SUITES[f"{world[0]}-resumed"]],
)
def test_resume_in_new_processes(check, label, suite, controller, ranks):
    check(suite, "train_and_save" + label[label.index("[") :], controller, ranks)
    check(f"{suite}-resumed", label, controller, ranks)


@pytest.mark.parametrize("label", SUITES["alone"])
@pytest.mark.parametrize("controller", ["gloo", "mpi"])
def test_one_rank(check, label, controller):
    check("alone", label, controller, 1)


def test_reported_traffic_agrees_with_the_interface_at_8_ranks():
    namespace = ["unshare", "--net", "--map-root-user", "sh", "-c"]
    prefix = [*namespace, 'ip link set lo up && exec "$@"', "-"]
    status, output = horovodrun(8, "gloo", "tests.scenarios.traffic", prefix=prefix, timeout=400)
    assert status == 0, output
    (line,) = [line for line in output.splitlines() if "traffic " in line]
    for case, (reported, counted) in json.loads(line.split("traffic ")[1]).items():
        # The interface also sees TCP's headers and Horovod's negotiation.
        assert reported <= counted <= 1.1 * reported, case
