"""Every scenario on real Horovod ranks. One launch runs a whole suite."""

import functools
import json

import pytest

from tests.launch import horovodrun
from tests.scenarios.launched import SUITES

WORLDS = [("gloo", 3), ("mpi", 2)]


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


@pytest.mark.parametrize("label", SUITES["main"])
@pytest.mark.parametrize(("controller", "ranks"), WORLDS)
def test_scenario(check, label, controller, ranks):
    check("main", label, controller, ranks)


@pytest.mark.parametrize("label", SUITES["resume"])
@pytest.mark.parametrize(("controller", "ranks"), WORLDS)
def test_resume_in_new_processes(check, label, controller, ranks):
    check("main", "train_and_save" + label[label.index("[") :], controller, ranks)
    check("resume", label, controller, ranks)


@pytest.mark.parametrize("label", SUITES["alone"])
@pytest.mark.parametrize("controller", ["gloo", "mpi"])
def test_one_rank(check, label, controller):
    check("alone", label, controller, 1)


def test_reported_traffic_agrees_with_the_interface():
    namespace = ["unshare", "--net", "--map-root-user", "sh", "-c"]
    prefix = [*namespace, 'ip link set lo up && exec "$@"', "-"]
    status, output = horovodrun(3, "gloo", "tests.scenarios.traffic", prefix=prefix, timeout=200)
    assert status == 0, output
    (line,) = [line for line in output.splitlines() if "traffic " in line]
    for case, (reported, counted) in json.loads(line.split("traffic ")[1]).items():
        # The interface also sees TCP's headers and Horovod's negotiation.
        assert reported <= counted <= 1.1 * reported, case
