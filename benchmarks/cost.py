"""What gradblame costs, beside plain `python` and anomaly mode.

    python benchmarks/cost.py [--rounds 3] [--share 1.0] [--ways run,deep] [PART...]

In a round, all the ways to run start at once, pinned to one core. Each ratio is CPU time over that of the
plain run of that round. A cell gives the median ratio and, in brackets, the lowest and the highest.
The way `again` is a second plain run, so it shows the error of the method.
"""

import argparse
import compileall
import json
import statistics
import sys
import tempfile
from pathlib import Path

from together import together

import gradblame

WORKLOADS = Path(__file__).resolve().parent / "workloads"
EXAMPLES = WORKLOADS.parents[1] / "examples"
LOOPS = {"tiny": 8_000, "cnn": 300, "transformer": 200, "gpt": 700, "episodes": 1_200, "unrolled": 1_600}
"""With the steps of about ten seconds. They are fixed, since the number of audits follows them."""
SYSTEMS = {"reinforce": 800, "actor_critic": 500}
"""The examples that are bound by Python, with their usual episodes. These take minutes."""
WAYS = {
    "plain": [],
    "again": [],
    "run": ["-m", "gradblame", "run"],
    "deep": ["-m", "gradblame", "run", "--deep"],
    "anomaly": [str(WORKLOADS / "anomaly.py")],
}
SLOW_WAYS = ("anomaly", "deep")
"""These cost the same in every step, so a fifth of the steps tell as much."""
GROWTH = {
    "nodes": ("unrolled", (40, 1_000), (40, 10_000)),
    "parameters": ("gpt", (40, 4), (40, 40)),
    "steps": ("tiny", (2_000,), (20_000,)),
}
"""A workload, and its arguments at one size and at ten times that."""


def command(way, *words):
    return [sys.executable, *WAYS[way], *map(str, words)]


def cell(ratios):
    spread = f" ({min(ratios):.2f}-{max(ratios):.2f})" if len(ratios) > 1 else ""
    return f"{statistics.median(ratios):.2f}{spread}"


def cells(rounds, way, *measures):
    """Each round has, for each way, the seconds that it took for equal work."""
    return [cell([times[way][measure] / times["plain"][measure] for times in rounds]) for measure in measures]


def print_row(label, rounds, ways, has_halves):
    row = cells(rounds, "run", "late") if has_halves and "run" in ways else [""]
    row += [text for way in ways[1:] for text in cells(rounds, way, "whole")]
    print(f"| {label} | {' | '.join(row)} |", flush=True)


def loop_round(name, ways, steps, *size):
    counts = [max(steps // 5, 2) if way in SLOW_WAYS else steps for way in ways]
    script = WORKLOADS / f"{name}.py"
    runs = together([command(way, script, count, *size) for way, count in zip(ways, counts, strict=True)])
    return {way: json.loads(run.stdout) for way, run in zip(ways, runs, strict=True)}


def time_loop(name, options):
    steps = max(round(LOOPS[name] * options.share), 2)
    rounds = [loop_round(name, options.ways, steps) for _ in range(options.rounds)]
    milliseconds = 1000 * statistics.median(times["plain"]["whole"] for times in rounds)
    print_row(f"{name}, {steps} steps of {milliseconds:.3g} ms", rounds, options.ways, True)


def time_system(name, options):
    episodes = max(round(SYSTEMS[name] * options.share), 2)
    rounds = [system_round(name, options.ways, episodes) for _ in range(options.rounds)]
    plain = statistics.median(times["plain"]["whole"] for times in rounds)
    print_row(f"{name}, {episodes} episodes, {plain:.0f} s", rounds, options.ways, False)


def system_round(name, ways, episodes):
    """Episodes grow longer, so the slow ways are compared with a plain run that is as short as theirs."""
    times = system_times(name, [way for way in ways if way not in SLOW_WAYS], episodes)
    if slow := [way for way in ways if way in SLOW_WAYS]:
        short = system_times(name, ["plain", *slow], max(episodes // 5, 2))
        scale = times["plain"]["whole"] / short["plain"]["whole"]
        times |= {way: {"whole": scale * short[way]["whole"]} for way in slow}
    return times


def system_times(name, ways, episodes):
    with tempfile.TemporaryDirectory() as scratch:
        words = [EXAMPLES / name / "train.py", "--quick", "--steps", episodes]
        metrics = {way: Path(scratch, f"{way}.json") for way in ways}
        together([command(w, *words, "--out", Path(scratch, w), "--metrics", metrics[w]) for w in ways])
        seconds = {way: json.loads(path.read_text())["cpu_seconds"] for way, path in metrics.items()}
        return {way: {"whole": sum(phases.values())} for way, phases in seconds.items()}


def start_up(options):
    words = ["-c", "import torch"]
    commands = [command("plain", *words), command("run", sys.executable, *words)]
    pairs = [[run.cpu_seconds for run in together(commands)] for _ in range(3 * options.rounds)]
    plain = statistics.median(seconds for seconds, _ in pairs)
    print(f"start-up adds {cell([run / base - 1 for base, run in pairs])} of `import torch`, {plain:.2f} s")


def growth(options):
    for what, (name, *sizes) in GROWTH.items():
        for label, words in zip(("once", "ten times"), sizes, strict=True):
            plain, run = loop_round(name, ["plain", "run"], *words).values()
            time, more = run["whole"] / plain["whole"], run["megabytes"] - plain["megabytes"]
            print(f"{label} the {what} ({name} {words}): time {time:.2f}, {more:.0f} MB more", flush=True)


def diagnosis(options):
    runs = together([command("run", WORKLOADS / "failing.py", nodes) for nodes in (10_000, 100_000)])
    few, many = (json.loads(run.stdout)["seconds"] for run in runs)
    print(f"diagnosis: {few:.2f} s for 10,000 nodes, {many:.2f} s for 100,000")


OTHERS = {"start-up": start_up, "growth": growth, "diagnosis": diagnosis}
PARTS = {**dict.fromkeys(LOOPS, time_loop), **dict.fromkeys(SYSTEMS, time_system), **OTHERS}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--share", type=float, default=1.0, help="of each workload's usual steps")
    parser.add_argument("--ways", default=",".join(list(WAYS)[1:]), help="default: %(default)s")
    options = parser.parse_args()
    options.ways = list(dict.fromkeys(["plain", *options.ways.split(",")]))
    if unknown := (set(options.parts) - PARTS.keys()) | (set(options.ways) - WAYS.keys()):
        parser.error(f"unknown part or way: {', '.join(sorted(unknown))}")
    if options.rounds < 1:
        parser.error("--rounds must be 1 or more")
    # As after `pip install`, whatever PYTHONDONTWRITEBYTECODE says.
    compileall.compile_dir(Path(gradblame.__file__).parent, quiet=1)
    print(f"| workload | run, second half | {' | '.join(options.ways[1:])} |")
    print("|---" * (len(options.ways) + 1) + "|")
    for part in options.parts or PARTS:
        OTHERS[part](options) if part in OTHERS else PARTS[part](part, options)


if __name__ == "__main__":
    main()
