"""Compare a fit with no settings to the best of a small grid, on real jobs.

The target is a score within 0.02 of the grid's best (2% for a decoder's loss), in at most three
times the time of that one fit, with no warning. Set the defaults on the development half only.
Results are kept: "as-it-came" and "grid" run only what is missing, and the others run again.
"""

import argparse
import ast
import json
import os
import subprocess
import sys
from pathlib import Path

import report
from jobs import HALVES, JOBS, Job, Settings
from models import CACHE

RUNS = ["as-it-came", "grid", "default", "retime"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--jobs", nargs="+", choices=list(JOBS), default=list(JOBS))
    add("--halves", nargs="+", choices=HALVES, default=HALVES)
    add(
        "--runs",
        nargs="*",
        choices=RUNS,
        default=RUNS[:3],
        help="retime repeats the grid's best; with no value, only the tables are printed",
    )
    add("--set", type=ast.literal_eval, default={}, help="a dict of settings for the default fit")
    add("--threads", type=int, help="n_threads of each fit")
    add("--seed", type=int, default=0, help="random_state of each fit; the rows stay the same")
    add("--clock", choices=["wall", "cpu"], default="wall", help="cpu suits a busy machine")
    add("--results", type=Path, default=CACHE / "results.jsonl")
    add("--quiet", action="store_true", help="print no score and no table")
    options = parser.parse_args()
    if not isinstance(options.set, dict):
        parser.error("--set takes a dict, such as \"{'learning_rate': 1e-4}\"")
    options.set = json.loads(json.dumps(options.set))  # as a stored record has them
    return options


def fit(job: Job, kind: str, settings: Settings, options: argparse.Namespace) -> report.Record:
    """Run a fit in a process of its own. One that fails gives a record of its error."""
    request = job.name, {"n_threads": options.threads, **settings}, kind == "default", options.seed
    command = [sys.executable, str(Path(__file__).with_name("fit.py")), repr(request)]
    limit = {"OMP_NUM_THREADS": str(options.threads)} if options.threads else {}  # for NumPy
    process = subprocess.run(command, capture_output=True, text=True, env=os.environ | limit)
    record = {"job": job.name, "kind": kind, "settings": settings}
    record |= {"seed": options.seed, "threads": options.threads}
    if process.returncode:
        return record | {"error": process.stderr[-2000:] or f"exit status {process.returncode}"}
    return record | json.loads(process.stdout.splitlines()[-1])


def progress(record: report.Record, is_quiet: bool) -> str:
    title = f"{record['job']}, {record['kind']}"
    if record["kind"] == "grid":
        title += f" ({report.summary(record['settings'])})"
    if "error" in record:
        return f"{title} failed:\n{record['error']}"
    times = f"{record['wall']:.1f} s, {record['cpu']:.1f} s of CPU"
    if is_quiet:
        return f"{title}: {times}"
    notes = [record["settings_"]] * (record["kind"] == "default") + record["warnings"]
    return "\n  ".join(
        [f"{title}: {record['score']:.3f} in {times}", *map(str, filter(None, notes))]
    )


def run_job(job: Job, results: report.Results, options: argparse.Namespace) -> None:
    def run(kind: str, settings: Settings) -> None:
        results.add(record := fit(job, kind, settings, options))
        print(progress(record, options.quiet), file=sys.stderr, flush=True)

    once = {"as-it-came": [report.as_it_came(job)] * job.has_start, "grid": job.grid}
    for kind, points in once.items():
        for point in points if kind in options.runs else []:
            if "score" not in (results.latest(job, kind, point) or {}):
                run(kind, point)
    if "default" in options.runs:
        run("default", options.set)
    if "retime" in options.runs and (best := results.best(job)):
        run("grid", best["settings"])


def main() -> None:
    options = parse_arguments()
    results = report.Results(options.results, options.seed)
    for half in options.halves:
        jobs = [JOBS[name] for name in options.jobs if JOBS[name].half == half]
        for job in jobs:
            run_job(job, results, options)
        if jobs and not options.quiet:
            table = report.table(jobs, results, options.set, options.clock)
            print(f"\n## The {half} half\n\n{table}", flush=True)


if __name__ == "__main__":
    main()
