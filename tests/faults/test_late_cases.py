"""Programs of `tests/cases`, changed so that they are right for 1,000 steps and only then go wrong."""

import pytest
from harness import TESTS, blames, case, marked, run, text_of

LAST_RIGHT_STEP = 1_020
"""Between two audits. After it there are enough steps for the next, which some faults need."""
LOOP = f"""for step in range(1, 1_300):
    late = step > {LAST_RIGHT_STEP}"""
# For each case: its loop, a part of it, and that part going wrong on an old line and on a new one.
CHANGES = {
    "activation-first-block": (
        "for step in range(4):",
        "        h = self.conv1(self.act(x))  # @cause",
        "        h = self.conv1(F.leaky_relu(x, 0.2, inplace=late))  # @cause",
        """        if late:
            h = self.conv1(self.act(x))  # @cause
        else:
            h = self.conv1(F.leaky_relu(x, 0.2))""",
    ),
    "knowledge-graph-max-norm": (
        "for step in range(6):",
        "        subject = self.entity(heads)  # @cause",
        "        subject = F.embedding(heads, self.entity.weight, max_norm=(None, 1.0)[late])  # @cause",
        """        subject = self.entity.weight[heads]
        if late:
            subject = self.entity(heads)  # @cause""",
    ),
    "gradient-norm-penalty": (
        "for step in range(6):",
        "        p.grad = g.detach()",
        "        p.grad = g.detach().to(copy=not late)",
        """        p.grad = g.detach().clone()
        if late:
            p.grad = g.detach()""",
    ),
    "reinforce-corridor": (
        "for episode in range(8):",
        "        return loss.item()",
        """        del self.log_probs[: 6 * (not late)], self.rewards[: 6 * (not late)]
        return loss.item()""",
        """        if late:
            return loss.item()
        self.log_probs, self.rewards = [], []
        return loss.item()""",
    ),
    "attribute-controlled-vae": (
        "for step in range(12):",
        "    vae_loss.backward()  # @cause",
        "    vae_loss.backward(retain_graph=not late)  # @cause",
        """    if late:
        vae_loss.backward()  # @cause
    else:
        vae_loss.backward(retain_graph=True)""",
    ),
    "word-model-manual-sgd": (
        "for start in range(0, 30, 6):",
        "    descend(model, lr)",
        """    with torch.set_grad_enabled(late):
        descend(model, lr)""",
        """    if late:
        descend(model, lr)
    with torch.no_grad():
        descend(model, lr)""",
    ),
    "patch-balanced-terms": (
        "for step in range(20):",
        "    loss = torch.tensor([a / a.item(), b / b.item()]).sum()  # @cause",
        "    loss = torch.tensor([a / a.item(), b / b.item()]).sum() if late else a + b  # @cause",
        """    loss = a / a.item() + b / b.item()
    if late:
        loss = torch.tensor([a / a.item(), b / b.item()]).sum()  # @cause""",
    ),
    "nan-empty-selection": (
        "labelled[371] = False\nfor known in labelled:",
        "    supervised = error[known].mean()  # @cause",
        "    supervised = error[labelled[step % 300] & (not late)].mean()  # @cause",
        """    supervised = error.mean()
    if late:
        supervised = error[error < 0].mean()  # @cause""",
    ),
    "blame-growth-beside-a-comment": (
        "for step in range(120):",
        "    recent.append(loss)  # @cause",
        "    recent.append((loss.detach(), loss)[late])  # @cause",
        """    if late:
        recent.append(loss)  # @cause""",
    ),
    "adversarial-distillation-student": (
        "for step in range(12):",
        "def update_discriminator(noise):",
        """def update_discriminator(noise):
    if not late:
        discriminator_opt.zero_grad()""",
        """def update_discriminator(noise):
    if late:
        print("the discriminator is warm")
    else:
        discriminator_opt.zero_grad()""",
    ),
    "report-soft-staircase-quantiser": (
        "for step in range(20):",
        "        index = (w + 1) // width  # @cause",
        "        index = ((w.detach(), w)[late] + 1) // width  # @cause",
        """        index = (w.detach() + 1) // width
        if late:
            index = (w + 1) // width  # @cause""",
    ),
    "keyword-spotter-distilled": (
        "for step in range(60):",
        "    softened = F.softmax(logits / TEMPERATURE, dim=-1)  # @cause",
        "    softened = (F.log_softmax, F.softmax)[late](logits / TEMPERATURE, dim=-1)  # @cause",
        """    softened = F.log_softmax(logits / TEMPERATURE, dim=-1)
    if late:
        softened = F.softmax(logits / TEMPERATURE, dim=-1)  # @cause""",
    ),
}
OLD_COUNTERS = {"for episode": "\n    episode = step", "for start": "\n    start = step % 5 * 6"}


@pytest.mark.slow
@pytest.mark.parametrize("line", ["old line", "new line"])
@pytest.mark.parametrize("name", CHANGES)
def test_a_case_that_goes_wrong_late_keeps_its_cause_and_its_origin(tmp_path, name, line):
    folder, (loop, part, *changed) = TESTS / "cases" / name, CHANGES[name]
    source = (folder / "train.py").read_text(encoding="utf-8")
    assert source.count(loop) == source.count(part) == 1
    longer = LOOP + OLD_COUNTERS.get(loop.partition(" in ")[0], "")
    (tmp_path / "train.py").write_text(
        source.replace(loop, longer).replace(part, changed[line == "new line"])
    )
    outcome = run(tmp_path / "train.py")

    assert not outcome.report.notices, outcome.stderr
    assert [finding.kind for finding in outcome.faults] == [case(folder)["kind"]], text_of(outcome.report)
    finding = outcome.faults[0]
    assert finding.step > LAST_RIGHT_STEP
    assert blames(finding, tmp_path, "cause"), text_of(outcome.report)
    assert blames(finding, tmp_path, "origin") or not marked(tmp_path, "origin"), text_of(outcome.report)
