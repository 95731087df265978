"""Routine passes and steps wait in the backlog, and spies rest in an optimizer's step."""

import json
import sys

import pytest
from harness import check_blame, check_quiet

STEPS = 400
LOOP = f"""
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)
    for step in range(1, {STEPS} + 1):
        x, is_last = torch.rand(4) + 1, step == {STEPS}
        optimizer.zero_grad()
"""


@pytest.mark.parametrize("term", ["model(x).softmax(0)[0]", "model(x).softmax(0)[0].log()"])
def test_no_rule_hears_most_steps_of_a_sound_program_at_once(tmp_path, term):
    """It fails for a new rule that hears every step and does not say when it can wait."""
    source = f"""
        from gradblame.session.session import current
        journal = current().instruments.core.journal
        if step == 200:
            before = journal.batches
        choice = torch.distributions.Categorical(logits=model(x))
        ({term} - choice.log_prob(torch.tensor(1))).backward()
        optimizer.step()
    print(journal.batches - before)
    """
    assert int(check_quiet(tmp_path, LOOP + source).stdout) < (STEPS - 200) / 2


def test_a_nan_that_the_loss_hides_does_not_wait(tmp_path):
    source = """
        grown = (model(x).sigmoid() * (1 + 1000 * (step == 390))).exp()  # @cause
        torch.where(grown < 10, grown, 0).sum().backward()
        optimizer.step()
    """
    assert check_blame(tmp_path, LOOP + source, "non-finite").step == 390


def test_writes_are_heard_after_a_step_that_raised(tmp_path):
    source = """
        model(x).sum().backward()
        optimizer.param_groups[0]["eps"] = (1e-8, None)[is_last]
        try:
            optimizer.step()
        except TypeError:
            pass
        result = x.clone().requires_grad_().exp()  # @origin
        (result.clone(), result)[is_last].detach().mul_(2)  # @cause
        result.sum().backward()
    """
    check_blame(tmp_path, LOOP + source, "saved-tensor-modified")


ROOTS = {
    "deep in the graph": """
        size = (model(x).abs() * (step != 390)).sqrt()  # @cause
        (model(size) + model(x).sigmoid().log()).sum().backward()
    """,
    "in one of two graphs of one size": """
        first, second = model(x).abs() * (step != 390), model(x).abs()
        if step % 2:
            loss = first.sin() + second.sqrt()
        else:
            loss = first.sqrt() + second.sin()  # @cause
        loss.sum().backward()
    """,
    "in graphs of many sizes": """
        terms = [(model(x).abs() * (step != 390)).sqrt() for _ in range(1 + step % 23)]  # @cause
        torch.stack(terms).sum().backward()
    """,
}


@pytest.mark.parametrize("place", ROOTS)
def test_the_root_of_a_zero_is_seen_on_the_short_way(tmp_path, place):
    finding = check_blame(tmp_path, LOOP + ROOTS[place] + "    optimizer.step()\n", "non-finite")
    assert (finding.step, finding.facts["operation"]) == (390, "sqrt")


def test_the_root_of_a_routine_pass_may_be_the_node_that_fails(tmp_path):
    source = """
        loss = F.mse_loss(model(x), target := x + 1)  # @origin
        (x.clone(), target)[is_last].zero_()  # @cause
        loss.backward()
        optimizer.step()
    """
    assert check_blame(tmp_path, LOOP + source, "saved-tensor-modified").step == STEPS


def test_graphs_that_are_kept_now_and_then_are_counted(tmp_path):
    source = """
        loss = model(x).square().sum()
        loss.backward()
        optimizer.step()
        kept.extend([loss] * (step > 100 and step % 10 == 0))  # @cause
    """
    check_blame(tmp_path, "\n    kept = []" + LOOP + source, "graph-growth")


@pytest.mark.skipif(sys.version_info < (3, 12), reason="nothing is put off without sys.monitoring")
def test_what_is_put_off_is_heard_as_if_it_had_been_counted_at_once(tmp_path):
    source = """
        import json
        from gradblame.instrument import routine
        from gradblame.session.session import current

        core, heard, longest = current().instruments.core, [], 0
        routine.EAGER_AFTER_AUDIT += 10**9 * IS_EAGER
        deliver, loaders = core.journal.deliver, current().instruments.program.loaders
        core.journal.deliver = lambda events: (heard.extend(events), deliver(events))
        torch.manual_seed(0)
        layers = nn.Linear(2, 2), nn.Linear(2, 2)
        optimizers = [torch.optim.SGD(layer.parameters(), lr=1e-3) for layer in layers]
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizers[0], 0.99)
        for x in torch.utils.data.DataLoader(torch.rand(300, 2)):
            for layer, optimizer in zip(layers, optimizers):
                optimizer.zero_grad()
                layer(x).add_(1).square().sum().backward()
                optimizer.step()
            scheduler.step()
            longest = max(longest, len(core.backlog._notes))
        core.journal.tell()
        kinds = ("Write", "BackwardEnds", "StepEnds", "SchedulerStepped")
        events = [getattr(event, "backward", event) for event in heard if type(event).__name__ in kinds]
        fields = ("ordinal", "step", "root", "loss", "versions", "version", "rates")
        rows = [[event.call.line[1], *(getattr(event, name, 0) for name in fields)] for event in events]
        print(json.dumps([longest, rows, [batch[:2] for batch in loaders.latest]]))
    """
    (none, *at_once), (many, *put_off) = (
        json.loads(check_quiet(tmp_path, source.replace("IS_EAGER", flag)).stdout)
        for flag in ("True", "False")
    )
    assert none == 0 and many > 100
    assert put_off == at_once and len(at_once[0]) >= 7 * 300
