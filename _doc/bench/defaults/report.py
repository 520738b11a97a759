"""The records of the fits, and the table that is made of them."""

import json
import math
from pathlib import Path
from typing import Any

from jobs import Job, Settings

GAP, TIME_RATIO = 0.02, 3
HEADER = ["job", "score", "rows", "as it came", "default", "grid's best", "its settings"]
HEADER += ["gap", "time ratio", "warnings", "target met"]

Record = dict[str, Any]


class Results:
    """A file of JSON lines, a fit to a line. Of fits that are alike, the latest counts."""

    def __init__(self, path: Path, seed: int) -> None:
        self.path, self.seed = path, seed

    def add(self, record: Record) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("a") as file:
            file.write(json.dumps(record) + "\n")

    def latest(self, job: Job, kind: str, settings: Settings) -> Record | None:
        lines = self.path.read_text().splitlines() if self.path.exists() else []
        key = {"job": job.name, "kind": kind, "settings": settings, "seed": self.seed}
        records = map(json.loads, reversed(lines))
        return next((record for record in records if key.items() <= record.items()), None)

    def best(self, job: Job) -> Record | None:
        """Return the best fit of the grid, once every point has been run."""
        records = [self.latest(job, "grid", point) for point in job.grid]
        if not all(records):
            return None
        scored = (record for record in records if math.isfinite(record.get("score", math.nan)))
        return max(scored, key=lambda record: record["score"], default=None)


def as_it_came(job: Job) -> Settings:
    return {**job.grid[0], "max_iter": 0}


def summary(settings: Settings) -> str:
    """Describe a point of a grid in a few words."""
    if settings["optimizer"] == "lbfgs":
        return "L-BFGS"
    rate = settings["learning_rate"]
    rate = f"{rate['*']:g}, head {rate['head.*']:g}" if isinstance(rate, dict) else f"{rate:g}"
    return f"rate {rate}; {settings['max_iter']} epochs; batch {settings['batch_size']}"


def _score(record: Record | None) -> str:
    return "" if not record else "failed" if "error" in record else f"{record['score']:.3f}"


def _verdict(job: Job, default: Record | None, best: Record | None, clock: str) -> list[str]:
    if not default or not best:
        return [""] * 4
    if "error" in default:
        return ["", "", "", "no"]
    gap = (best["score"] - default["score"]) / (abs(best["score"]) if job.is_relative else 1)
    ratio, warned = default[clock] / best[clock], len(default["warnings"])
    is_met = round(gap, 9) <= GAP and ratio <= TIME_RATIO and not warned
    shown = f"{gap:.1%}" if job.is_relative else f"{gap:.3f}"
    if default["threads"] != best["threads"]:
        return [shown, "threads differ", str(warned), ""]
    return [shown, f"{ratio:.1f}", str(warned), "yes" if is_met else "no"]


def table(jobs: list[Job], results: Results, extra: Settings, clock: str) -> str:
    """Compare each job's default fit with its grid, in Markdown."""
    lines = [HEADER, ["---"] * len(HEADER)]
    for job in jobs:
        start = results.latest(job, "as-it-came", as_it_came(job))
        default, best = results.latest(job, "default", extra), results.best(job)
        rows = (best or default or start or {}).get("rows", "")
        cells = [job.name, job.metric, str(rows), *map(_score, (start, default, best))]
        cells += [summary(best["settings"]) if best else "", *_verdict(job, default, best, clock)]
        lines.append(cells)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
