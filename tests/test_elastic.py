import json
import sys

from tests.launch import elastic_launcher, run


def test_training_goes_on_from_the_last_commit_as_workers_leave_and_join(tmp_path):
    launcher = elastic_launcher(tmp_path, "localhost:2\n127.0.0.1:1\n")
    worker = [sys.executable, "-m", "tests.scenarios.elastic", tmp_path]
    status, output = run([*launcher, "-np", 3, *worker], timeout=300)
    assert status == 0, output
    files = tmp_path.glob("*.jsonl")
    logs = sorted((list(map(json.loads, f.read_text().splitlines())) for f in files), key=len)
    joined, died, *survivors = logs

    def course(log):
        return [(entry["step"], entry["size"]) for entry in log]

    with_three = [(step, 3) for step in (0, 1, 2, 3, 4, 5, 4, 5, 6, 7, 8)]
    assert course(died) == with_three
    assert course(joined) == [(step, 3) for step in range(12, 16)]
    for log in survivors:
        assert course(log) == with_three + [(step, 2) for step in range(8, 12)] + course(joined)
        planned = {entry["step"]: entry["planned_for"] for entry in log[len(with_three) :]}
        assert planned == {step: [] for step in range(8, 16)} | {11: [2], 15: [3]}
        assert log[4:6] == log[6:8]  # a restore brings back each rank's own residuals

    shared = {}
    for entry in (entry for log in logs for entry in log):
        assert entry["counted"] == [entry["step"] + 1] * 2
        assert shared.setdefault((entry["step"], entry["size"]), entry["shared"]) == entry["shared"]
    assert survivors[0][7]["own"] != survivors[1][7]["own"]
