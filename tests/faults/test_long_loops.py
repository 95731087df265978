"""A step that repeats one loop many times is audited only in part, and keeps its findings."""

import pytest
from harness import check_blame, check_quiet

from gradblame.instrument.repeats import ROUNDS, ROUNDS_AGAIN

LOOP = f"""
    cell, head = nn.Linear(2, 2), nn.Linear(2, 1)
    optimizer = torch.optim.SGD([*cell.parameters(), *head.parameters()], lr=1e-3)
    for step in range(3):
        optimizer.zero_grad()
        state, terms = torch.ones(2), []
        for time in range({ROUNDS + 100}):
            state, is_late = cell(state).tanh(), time > {ROUNDS + 50}
"""
FAULTS = {
    "a cut in every round": ("graph-cut", """
            terms.append(head(state).detach())  # @cause
        (state.sum() + torch.stack(terms).sum()).backward()
        optimizer.step()
    """),
    "a cut in the late rounds": ("graph-cut", """
            last = (torch.clone, torch.detach)[is_late](head(state)) * 2  # @cause
        (state.sum() + last.sum()).backward()
        optimizer.step()
    """),
    "a NaN in the late rounds": ("non-finite", """
            terms.append((head(state).sigmoid() - 2 * is_late).log())  # @cause
        torch.stack(terms).sum().backward()
        optimizer.step()
    """),
}  # fmt: skip


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_a_long_loop(tmp_path, fault):
    kind, rest = FAULTS[fault]
    check_blame(tmp_path, LOOP + rest, kind)


def test_the_later_rounds_make_no_events(tmp_path):
    counter = """
    from gradblame.session.session import current
    names, operations = [], current().instruments.operations
    operations.after_each.append(lambda live: names.append(live.name))
    """
    rest = """
            terms.append(head(state))
        torch.stack(terms).sum().backward()
        optimizer.step()
    print(names.count("tanh"))
    """
    assert int(check_quiet(tmp_path, counter + LOOP + rest).stdout) == 3 * ROUNDS


KNOWN_LOOP = """
    cell, head = nn.Linear(2, 2), nn.Linear(2, 1)
    optimizer = torch.optim.SGD([*cell.parameters(), *head.parameters()], lr=1e-3)
    for step in range(1, 101):
        optimizer.zero_grad()
        state, terms = torch.ones(2), []
        for time in range(40):
            state = cell(state).tanh()
            terms.append((torch.clone, torch.detach)[step > LAST](head(state)))  # @cause
        (state.sum() + torch.stack(terms).sum()).backward()
        optimizer.step()
"""


def test_a_later_audit_records_fewer_rounds_of_a_loop_that_it_knows(tmp_path):
    counter = """
    from collections import Counter
    from gradblame.session.session import current
    rounds, session = Counter(), current()
    count = lambda live: rounds.update([session.clock.forward_step] * (live.name == "tanh"))
    session.instruments.operations.after_each.append(count)
    """
    source = counter + KNOWN_LOOP.replace("LAST", "100") + "    print(rounds[1], rounds[max(rounds)])"
    assert check_quiet(tmp_path, source).stdout.split() == ["40", str(ROUNDS_AGAIN)]


def test_a_fault_that_begins_in_a_known_loop(tmp_path):
    assert check_blame(tmp_path, KNOWN_LOOP.replace("LAST", "60"), "graph-cut").step > 60
