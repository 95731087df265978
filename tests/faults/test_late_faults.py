"""Faults that come only after 1,000 steps. From Python 3.12 the nodes of such a step carry no marks."""

import sys
from textwrap import dedent, indent

import pytest
from harness import blames, check_blame, run, write_program

MARK_EVERY_NODE = """
from gradblame.session.session import current
current().instruments.core.marks.hold(10**9)
"""
MODEL = """
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x):
        return self.layer(x).tanh() * 0.5 + x

class Refuses(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, length):
        ctx.length = length
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.view(ctx.length), None

model, head = nn.Sequential(Block(), Block()), nn.Linear(4, 4)
optimizer = torch.optim.SGD([*model.parameters(), *head.parameters()], lr=1e-4)
kept, total, state = [], 0.0, torch.ones(4)
for step in range(1, LAST + 1):
    x, late = torch.rand(4) + 1, step > 1010
    optimizer.zero_grad()
"""
# For each fault: its kind, the steps that it needs, the program on old lines, and that with a new line.
FAULTS = {
    "overwritten result": ("saved-tensor-modified", 1, """
        first, second = model(x).exp(), head(x).exp()  # @origin
        (first.clone(), first)[late].detach().mul_(2)  # @cause
        loss = (first + second).sum()
    """, """
        first, second = model(x).exp(), head(x).exp()  # @origin
        if late:
            first.detach().mul_(2)  # @cause
        loss = (first + second).sum()
    """),
    "overwritten input": ("saved-tensor-modified", 1, """
        loss = (model(x + 0) + head(x)).sum()  # @origin
        (x.clone(), x)[late].zero_()  # @cause
    """, """
        loss = (model(x + 0) + head(x)).sum()  # @origin
        if late:
            x.zero_()  # @cause
    """),
    "in-place activation": ("saved-tensor-modified", 1, """
        gate = head(model(x)).sigmoid()  # @origin
        loss = F.relu(gate, inplace=late).sum()  # @cause
    """, """
        gate = head(model(x)).sigmoid()  # @origin
        loss = (gate.relu_() if late else gate.relu()).sum()  # @cause
    """),
    "carried state": ("graph-freed", 2, """
        hidden = head(model(x) * state).tanh()  # @origin
        state = (hidden.detach(), hidden)[late]
        hidden.sum().backward()  # @cause
    """, """
        hidden = head(model(x) * state).tanh()  # @origin
        state = hidden.detach()
        if late:
            state = hidden
        hidden.sum().backward()  # @cause
    """),
    "second backward": ("graph-freed", 1, """
        hidden = head(model(x)).exp()  # @origin
        hidden.mean().backward(retain_graph=not late)  # @cause
        loss = hidden.sum()
    """, """
        hidden = head(model(x)).exp()  # @origin
        if late:
            hidden.mean().backward()  # @cause
        loss = hidden.sum()
    """),
    "logarithm of a negative": ("non-finite", 1, """
        loss = head(x).exp().log().sum() + (model(x).sigmoid() - 2 * late).log().sum()  # @cause
    """, """
        loss = head(model(x)).sum()
        if late:
            loss = loss + (model(x).sigmoid() - 2).log().sum()  # @cause
    """),
    "root of zero": ("non-finite", 1, """
        loss = (head(model(x)).abs() * (not late)).sqrt().sum()  # @cause
    """, """
        loss = head(model(x)).sum()
        if late:
            loss = loss + (model(x) * 0).sqrt().sum()  # @cause
    """),
    "running total": ("graph-growth", 10, """
        loss = head(model(x)).square().sum()
        total = total + (loss.item(), loss)[late]  # @cause
    """, """
        loss = head(model(x)).square().sum()
        if late:
            total += loss  # @cause
    """),
    "kept features": ("graph-growth", 130, """
        features = model(x)
        kept.extend([features] * late)  # @cause
        loss = head(features).square().sum()
    """, """
        features = model(x)
        if late:
            kept.append(features)  # @cause
        loss = head(features).square().sum()
    """),
    "cut term": ("graph-cut", 230, """
        penalty = head(x).square().sum()
        loss = model(x).square().sum() + (torch.clone, torch.detach)[late](penalty)  # @cause
    """, """
        penalty = head(x).square().sum()
        loss = model(x).square().sum() + (penalty.detach() if late else penalty)  # @cause
    """),
    "a backward that raises": (None, 1, """
        first = Refuses.apply(model(x), 4)
        second = Refuses.apply(head(x), 4 + late)  # @origin
        loss = Refuses.apply(first + second, 4).sum()
    """, """
        loss = Refuses.apply(model(x), 4).sum() + head(x).sum()
        if late:
            loss = loss + Refuses.apply(head(x), 5).sum()  # @origin
    """),
}  # fmt: skip


def fault_of(folder, steps, body, prelude):
    """Both preludes have as many lines, so the sites of two runs can be compared."""
    body = dedent(body) + "loss.backward()\n" * ("loss =" in body) + "optimizer.step()\n"
    loop = MODEL.replace("LAST", str(1010 + steps)) + indent(body, "    ")
    outcome = run(write_program(folder, prelude + loop))
    assert outcome.faults and not outcome.report.notices, outcome.stderr
    return outcome.faults[0]


@pytest.mark.parametrize("line", ["old line", "new line"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_late_fault_keeps_its_cause_and_its_origin(tmp_path, fault, line):
    kind, steps, *bodies = FAULTS[fault]
    body = bodies[line == "new line"]
    finding = fault_of(tmp_path, steps, body, "\n" * MARK_EVERY_NODE.count("\n"))

    assert kind in (None, finding.kind)
    for role in ("cause", "origin"):
        assert f"@{role}" not in body or blames(finding, tmp_path, role), (role, finding.site(role))
    if sys.version_info >= (3, 12):  # Columns and callers too are as the marks would have had them.
        assert finding.sites == fault_of(tmp_path, steps, body, MARK_EVERY_NODE).sites


SWITCHES = {
    "graph-cut": """
        with torch.set_grad_enabled(not late):  # @cause
            loss = head(model(x)).sum()  # @cause
    """,
    "inference-tensor": """
        with torch.inference_mode(late):
            doubled = x * 2  # @cause
        loss = head(doubled).sum()
    """,
}


@pytest.mark.parametrize("kind", SWITCHES)
def test_an_old_switch_that_turns_gradients_off_late_is_audited_at_once(tmp_path, kind):
    finding = fault_of(tmp_path, 1, SWITCHES[kind], "")
    assert finding.kind == kind and blames(finding, tmp_path, "cause")


def test_a_cut_that_no_line_gives_away_blames_none_and_says_how_to_find_it(tmp_path):
    finding = fault_of(tmp_path, 1, "loss = (torch.clone, torch.detach)[late](head(model(x)).sum())\n", "")
    assert (finding.kind, finding.site("cause"), finding.facts["audit_from"]) == ("graph-cut", None, 1010)


@pytest.mark.skipif(sys.version_info < (3, 12), reason="needs sys.monitoring")
def test_a_line_that_stops_running_is_noticed_without_waiting_for_the_next_audit(tmp_path):
    body = """
        if not late:
            model.zero_grad()
        loss = model(x).sum()
    """
    source = MODEL.replace("    optimizer.zero_grad()\n", "").replace("LAST", "1030")
    source += indent(dedent(body) + "loss.backward()  # @cause\noptimizer.step()\n", "    ")
    assert check_blame(tmp_path, source, "stale-gradient").step > 1010
