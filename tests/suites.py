"""Turns the scenarios of real launches into tests. One launch runs a whole suite."""

import functools
import json
import os
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.launch import launch
from tests.scenarios.launched import scenarios


class Launch(NamedTuple):
    way: str
    suite: str
    launcher: str
    ranks: int

    def resumed(self):
        """New processes, which load what this launch has saved."""
        return self._replace(suite=f"{self.suite}-resumed")

    def check(self, label):
        if self.suite.endswith("-resumed"):
            first = self._replace(suite=self.suite.removesuffix("-resumed"))
            first.check("train_and_save" + label[label.index("[") :])
        results, output = _results(self)
        for rank, failures in enumerate(results):
            if label not in failures:
                pytest.fail(f"rank {rank} never finished this:\n{output[-3000:]}", pytrace=False)
            assert failures[label] is None, f"on rank {rank}:\n{failures[label]}"


def each_scenario(*launches):
    """With GRADCOMP_TEST_ALL=1, "usual" suites have every method in every scenario."""
    if os.environ.get("GRADCOMP_TEST_ALL") == "1":
        launches = [each._replace(suite=each.suite.replace("usual", "all")) for each in launches]
    return pytest.mark.parametrize(
        ("launch", "label"),
        [
            pytest.param(each, label, id=f"{each.suite}-{each.launcher}-{each.ranks}-{label}")
            for each in launches
            for label in scenarios(each.way, each.suite)
        ],
    )


@functools.cache
def _folder(way, launcher, ranks):
    return tempfile.TemporaryDirectory()


@functools.cache
def _results(what):
    way, suite, launcher, ranks = what
    folder = Path(_folder(way, launcher, ranks).name)
    status, output = launch(launcher, ranks, "-m", "tests.scenarios.launched", way, suite, folder)
    logs = [folder / f"{suite}-{rank}.jsonl" for rank in range(ranks)]
    lines = [log.read_text().splitlines() if log.exists() else [] for log in logs]
    results = [{label: failure for label, failure, _ in map(json.loads, each)} for each in lines]
    if status != 0 and results[0]:  # the last scenario takes the blame for a bad exit
        results[0][[*results[0]][-1]] = f"the launch ended with {status}:\n{output[-3000:]}"
    return results, output
