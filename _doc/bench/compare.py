"""Time whole fits beside other libraries: in turns, each in a fresh process, on the same cores.

It prints a table and draws a chart. Run it on a quiet Linux machine, with ``make bench``.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median

import texts
from cases import CASES, COMPILED, EAGER, INT8, OURS, Case
from entrants import ENTRANTS, FIRST_STEP, MISSING
from files import CACHE, files_for

HERE = Path(__file__).parent
COLUMNS = "whole fit, s", "over ours", "step, ms", "over ours", "start, s", "peak MB", "loss"
Figures = dict[str, float]
Results = dict[str, Figures]


class Benchmark:
    """Runs the entrants. One that is missing, too slow or failing does not stop the others."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.notes: list[str] = []
        self.failures: list[str] = []

    def measure(self, case: Case) -> Results:
        """The median over the rounds of each figure of each entrant."""
        options, files = self.options, files_for(case, self.options.cache)
        if case.has_text:
            self.notes.append(texts.describe(case, options.cache, files[1]))
        names = [name for name in (OURS, *case.peers) if name in options.entrants]
        names += [FIRST_STEP] if OURS in names else []
        runs: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        for _ in range(options.rounds):
            for name in list(names):
                figures = self.run(name, case, files)
                if not figures or name == COMPILED:  # which takes minutes
                    names.remove(name)
                for key, figure in figures.items():
                    runs[OURS if name == FIRST_STEP else name][key].append(figure)
        return {
            name: {key: median(found) for key, found in figures.items()}
            for name, figures in runs.items()
            if "fit" in figures
        }

    def run(self, name: str, case: Case, files: tuple[str, str]) -> Figures:
        options, who = self.options, f"{case.name}: {name}"
        python = options.ort_training if name == "onnxruntime-training" else sys.executable
        sizes = case.steps_per_epoch, case.epochs
        command = python, HERE / "entrants.py", name, case.name, *sizes, options.cache, *files
        try:
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as empty:
                job = subprocess.run(
                    list(map(str, command)),
                    capture_output=True,
                    text=True,
                    timeout=options.limit,
                    env=os.environ | {"TORCHINDUCTOR_CACHE_DIR": options.compiled or empty},
                )
        except subprocess.TimeoutExpired:
            self.notes.append(f"{who} was stopped after {options.limit:g} s.")
            return {}
        if job.returncode == MISSING and name not in (OURS, FIRST_STEP):
            self.notes.append(f"{who} was skipped. {job.stderr.splitlines()[-1]}.")
        elif job.returncode:
            print(f"{who} failed:\n{job.stderr}", file=sys.stderr)
            self.failures.append(f"{who} failed.")
        return {} if job.returncode else json.loads(job.stdout.splitlines()[-1])


def disagrees(results: Results) -> list[str]:
    """The entrants that did not reach about our loss. New layers and row orders can differ."""
    ours = results[OURS]["loss"]
    return [name for name, r in results.items() if not abs(r["loss"] - ours) <= 0.03 + 0.2 * ours]


def print_rows(case: Case, results: Results) -> None:
    for number, (name, r) in enumerate(results.items()):
        fit, step = (
            f"**{r[key] / results[OURS][key]:.2f}x**" if name != OURS and OURS in results else ""
            for key in ("fit", "step")
        )
        start, ms = r.get(FIRST_STEP, r.get("compiling")), r["step"] * 1e3
        cells = (
            "" if number else case.name,
            "PEFT" if name == EAGER and case.trains == "lora" else name,
            *(f"{r['fit']:.2f}", fit, f"{ms:,.0f}" if ms >= 100 else f"{ms:.3g}", step),
            *("" if start is None else f"{start:.2f}", f"{r['memory']:,.0f}", f"{r['loss']:.3f}"),
        )
        print(f"| {' | '.join(cells)} |", flush=True)


def draw(everything: dict[str, Results], path: Path) -> None:
    from matplotlib.figure import Figure

    bars = [
        (case, name, r["fit"] / results[OURS]["fit"])
        for case, results in everything.items()
        for name, r in results.items()
        if OURS in results and name not in (OURS, INT8, "OrtModule", COMPILED)
    ]
    if not bars:
        return
    figure = Figure((7, 1 + 0.24 * len(bars)), layout="constrained")
    axes = figure.subplots()
    ratios = [ratio for _, _, ratio in bars]
    drawn = axes.barh(
        [f"{case}: {name}" for case, name, _ in bars],
        [ratio - 1 for ratio in ratios],
        left=1,
        color=["#2a7ab0" if ratio >= 1 else "#d1652b" for ratio in ratios],
    )
    axes.bar_label(drawn, [f"{ratio:.2f}x" for ratio in ratios], padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(
        xscale="log", xlim=(min(*ratios, 1) / 1.6, max(*ratios, 1) * 1.6), ylim=(len(bars), -1)
    )
    axes.set_xlabel("the peer's time for a whole fit, over onnxcustom's")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.xaxis.set_minor_formatter("")
    figure.savefig(path, dpi=100)


def parse() -> argparse.Namespace:
    parser, entrants = argparse.ArgumentParser(description=__doc__), {*ENTRANTS} - {FIRST_STEP}
    add = parser.add_argument
    add("cases", nargs="*", metavar="case", help=f"by default all: {list(CASES)}")
    add("--rounds", type=int, default=3, help=f"{COMPILED} has only one")
    add("--entrants", type=lambda names: {*names.split(",")}, default=entrants, metavar="A,B")
    add("--steps", type=int, help="batches in an epoch, in place of each case's own number")
    add("--epochs", type=int)
    add("--limit", type=float, metavar="SECONDS", help="stop an entrant that takes longer")
    add("--cache", type=Path, default=CACHE, help="keeps what is made")
    add("--compiled", metavar="FOLDER", help=f"keeps {COMPILED}'s work; by default it starts cold")
    add("--ort-training", metavar="PYTHON", default=sys.executable, help="one that has it")
    add("--chart", type=Path, default=Path("bench.png"))
    options = parser.parse_args()
    for kind, chosen, known in (
        ("case", options.cases, CASES),
        ("entrant", options.entrants, entrants),
    ):
        if unknown := {*chosen} - {*known}:
            parser.error(f"there is no {kind} {unknown}; choose from {sorted(known)}")
    return options


def main() -> None:
    benchmark, everything = Benchmark(options := parse()), {}
    print(f"| case | library | {' | '.join(COLUMNS)} |")
    print("|---|---|" + "--:|" * len(COLUMNS), flush=True)
    try:
        for name in options.cases or CASES:
            case = CASES[name].resized(options.steps, options.epochs)
            results = everything[name] = benchmark.measure(case)
            print_rows(case, results)
            if OURS in results and (odd := disagrees(results)):
                benchmark.failures.append(f"{name}: {odd} reached another loss than ours.")
    finally:
        print("", *benchmark.notes, sep="\n")
    draw(everything, options.chart)
    if benchmark.failures:
        raise SystemExit("\n".join(benchmark.failures))


if __name__ == "__main__":
    main()
