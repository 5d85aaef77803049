import json

from benchmarks.contest import Artifact, Contest, Entry, Schedule
from benchmarks.report import Report
from benchmarks.workers import Call

FAKES = "tests.benchmarks.fakes"


def test_a_faulty_contestant_costs_the_others_nothing(tmp_path, capsys):
    path = tmp_path / "reference.npy"
    reference = Artifact(path, Call(f"{FAKES}:write_reference", (path,)))

    def entry(name, seconds=1.0, **fields):
        return Entry("case", name, Call(f"{FAKES}:Fake", (name, seconds)), reference, 0, **fields)

    faults = ["raises", "dies", "hangs", "decays"]
    entries = [
        *map(entry, faults),
        entry("absent", packages=("no_such_package",)),
        entry("ours", 1.0, rivals=(*faults, "absent", "theirs")),
        entry("theirs", 4.0),
    ]
    with Contest(Schedule(("host",), jobs=2, seconds=0, run_timeout=3)) as contest:
        Report(("host",), tmp_path / "out.json").stream(contest.run(entries))

    results = {
        r["contestant"]: r for r in json.loads((tmp_path / "out.json").read_text())["results"]
    }
    assert {name: (r["status"], r["reason"]) for name, r in results.items()} == {
        "raises": ("failed", "ValueError: no such kernel"),
        "dies": ("failed", "the process died with exit code -9"),
        "hangs": ("failed", "no answer in 3 s"),
        "decays": ("wrong", "the error is over 0"),
        "absent": ("skipped", "no_such_package is not installed"),
        "ours": ("ok", ""),
        "theirs": ("ok", ""),
    }
    assert results["ours"]["ratios"] == {"theirs": {"host": 0.25}}
    assert "decays WRONG" in capsys.readouterr().out
