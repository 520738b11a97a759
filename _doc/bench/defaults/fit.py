"""Run one fit, and print its record as JSON. The runner starts this once for each fit."""

import ast
import json
import sys
import time
import warnings
from typing import Any

from jobs import JOBS, Job, Settings


def measure(job: Job, settings: Settings, is_default: bool, seed: int) -> dict[str, Any]:
    """Fit and score a job's estimator. Only ``fit`` is timed, and only its warnings count."""
    setup = job.set_up()
    estimator, rows = setup.estimator, setup.rows
    if setup.recipe is not None and not is_default:
        estimator.set_params(model=setup.recipe)
    estimator.set_params(random_state=seed).set_params(**settings)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        wall, cpu = time.perf_counter(), time.process_time()
        estimator.fit(rows.X, rows.y)
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    return {
        "rows": len(rows.X),
        "score": float(setup.score(estimator, rows.X_test, rows.y_test)),
        "wall": wall,
        "cpu": cpu,
        "warnings": [f"{found.category.__name__}: {found.message}" for found in caught],
        "settings_": getattr(estimator, "settings_", None),
    }


if __name__ == "__main__":
    name, *arguments = ast.literal_eval(sys.argv[1])
    print(json.dumps(measure(JOBS[name], *arguments), default=repr))
