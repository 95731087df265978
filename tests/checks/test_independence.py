"""No check depends on another. The programs are the shortest of each kind in `tests/cases`."""

import subprocess
import sys
from multiprocessing import forkserver

import pytest
from harness import blames, case, plain_programs, run, write_program

from gradblame.judge.judge import Judge
from gradblame.judge.verdicts import Verdicts
from gradblame.kinds import KINDS
from gradblame.session.session import TRACE_VARIABLE
from gradblame.trace.stored import StoredTrace

PROGRAMS = {}
for folder in sorted(plain_programs("cases"), key=lambda folder: (folder / "train.py").stat().st_size):
    if not folder.name.startswith("late-") and not case(folder).keys() & {"deep", "probe"}:
        PROGRAMS.setdefault((case(folder)["kind"], case(folder)["raises"]), folder)
SILENT = {kind: folder for (kind, raises), folder in PROGRAMS.items() if not raises}


def fail(check, fault):
    raise fault


def judged(trace, checks):
    """Before one kind is preferred to another."""
    verdicts = Verdicts()
    trace.replay(Judge(trace.program, verdicts, fail, checks).hear)
    return list(verdicts.found.values())


def places(findings):
    return [(finding.identity, finding.severity) for finding in findings]


@pytest.fixture
def record(tmp_path, monkeypatch):
    forkserver.ensure_running()  # Or it might start with the variable, and hand it to every later test.
    monkeypatch.setenv(TRACE_VARIABLE, str(tmp_path / "trace.json"))
    return lambda folder: (run(folder / "train.py"), tmp_path / "trace.json")


ENTANGLED = [
    *(SILENT[kind] for kind in ("graph-cut", "idle-parameter", "stale-gradient", "lost-gradient")),
    *(PROGRAMS[kind, True] for kind in ("saved-tensor-modified", "graph-freed", "graph-cut")),
]
"""The kinds whose faults several rules take an interest in."""


@pytest.mark.parametrize("folder", ENTANGLED, ids=lambda folder: folder.name)
def test_turning_off_each_check_in_turn_changes_no_other(folder, record):
    outcome, path = record(folder)
    trace = StoredTrace.read(path.read_text())
    everything = judged(trace, KINDS)
    assert outcome.faults and set(places(outcome.faults)) <= set(places(everything))

    # An error gets one explanation, so other kinds are asked about it once its own is off.
    for off in set(KINDS) - {finding.kind for finding in everything if finding.severity == "error"}:
        found = judged(trace, [kind for kind in KINDS if kind != off])
        assert found == [finding for finding in everything if finding.kind != off], off


@pytest.mark.parametrize("kind", SILENT)
def test_a_check_alone_gets_the_audits_and_the_numbers_that_it_needs(kind):
    alone = run(SILENT[kind] / "train.py", ignore=tuple(other for other in KINDS if other != kind))
    assert alone.faults and blames(alone.faults[0], SILENT[kind], "cause")


WITHOUT_TORCH = """
import pathlib, sys
sys.modules["torch"] = None
from gradblame.judge.judge import Judge
from gradblame.judge.verdicts import Verdicts
from gradblame.trace.stored import StoredTrace

trace, verdicts = StoredTrace.read(pathlib.Path(sys.argv[1]).read_text()), Verdicts()
trace.replay(Judge(trace.program, verdicts, print).hear)
print(*(finding.kind for finding in verdicts.findings))
"""


def test_a_stored_trace_is_judged_without_torch(record):
    _, path = record(SILENT["stale-gradient"])
    done = subprocess.run([sys.executable, "-c", WITHOUT_TORCH, path], capture_output=True, text=True)
    assert done.stdout == "stale-gradient\n", done.stderr


def test_a_write_under_the_jit_tracer_leaves_no_tensor_in_the_trace(tmp_path, record):
    write_program(tmp_path, "torch.jit.trace(lambda x: x.clone()[1:].relu_(), torch.ones(3))")
    outcome, path = record(tmp_path)
    assert outcome.status == 0 and "relu_" in path.read_text(), outcome.stderr
