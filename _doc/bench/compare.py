"""Time whole fits beside other libraries: in turns, each in a fresh process, on the same cores.

It prints a table and draws a chart. Run it on a quiet Linux machine, with ``make bench``.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from cases import CASES, Case

HERE = Path(__file__).parent
OURS = "onnxcustom"
Results = dict[str, dict[str, float]]


def output_of(*command: object) -> str:
    job = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if job.returncode:
        raise SystemExit(f"{command} failed:\n{job.stderr}")
    return job.stdout


def files_for(case: Case, folder: str) -> tuple[str, str]:
    """The ONNX model, and what PyTorch loads."""
    if case.kind != "text":
        output_of(sys.executable, HERE / "networks.py", case.name, file := f"{folder}/model.onnx")
        return file, file
    from huggingface_hub import hf_hub_download

    hf_hub_download(original := "sentence-transformers/all-MiniLM-L6-v2", "config.json")
    weights = Path(hf_hub_download(original, "model.safetensors"))
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), str(weights.parent)


def measure(case: Case, rounds: int, pythons: dict[str, str | None]) -> Results:
    """The median over the rounds of each figure of each entrant."""
    names = [name for name in (OURS, *case.peers) if pythons.get(name, sys.executable)]
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in names}
    with tempfile.TemporaryDirectory() as folder:
        model, original = files_for(case, folder)
        for name in names * rounds:
            python, file = (
                pythons.get(name, sys.executable),
                original if name == "PyTorch" else model,
            )
            printed = output_of(python, HERE / "entrants.py", name, case.name, file)
            runs[name].append(json.loads(printed.splitlines()[-1]))
    return {
        name: {key: median(r[key] for r in found) for key in found[0]}
        for name, found in runs.items()
    }


def disagrees(results: Results) -> list[str]:
    """The entrants that did not reach about our loss. Starting weights and row orders differ."""
    ours = results[OURS]["loss"]
    return [name for name, r in results.items() if abs(r["loss"] - ours) > 0.03 + 0.2 * ours]


def print_rows(case: Case, results: Results) -> None:
    for name, r in results.items():
        ratio = "" if name == OURS else f"**{r['fit'] / results[OURS]['fit']:.2f}x**"
        figures = f"{r['fit']:.2f}", ratio, f"{r['step'] * 1e6:,.0f}", f"{r['memory']:,.0f}"
        cells = case.name if name == OURS else "", name, *figures, f"{r['loss']:.3f}"
        print(f"| {' | '.join(cells)} |", flush=True)


def draw(everything: dict[str, Results], path: Path) -> None:
    from matplotlib.figure import Figure

    bars = [
        (case, name, r["fit"] / results[OURS]["fit"])
        for case, results in everything.items()
        for name, r in results.items()
        if name not in (OURS, "OrtModule")
    ]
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="case", help=f"by default all: {list(CASES)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--ort-training", metavar="PYTHON", help="an interpreter that has it")
    parser.add_argument("--chart", type=Path, default=Path("bench.png"))
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"there is no case {unknown}; choose from {list(CASES)}")
    print("| case | library | whole fit, s | over ours | step, µs | peak MB | loss |")
    print("|---|---|--:|--:|--:|--:|--:|")
    everything = {}
    for name in options.cases or CASES:
        pythons = {"onnxruntime-training": options.ort_training}
        everything[name] = measure(CASES[name], options.rounds, pythons)
        print_rows(CASES[name], everything[name])
    draw(everything, options.chart)
    if odd := {name: found for name, r in everything.items() if (found := disagrees(r))}:
        raise SystemExit(f"These reached another loss, so their times do not compare: {odd}")


if __name__ == "__main__":
    main()
