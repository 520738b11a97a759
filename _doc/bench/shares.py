"""Print where the time of a case's fit goes, by the runtime's own profiler."""

import argparse
import json
import tempfile
import warnings
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import onnxruntime
import texts
from cases import CASES
from entrants import onnxcustom
from files import CACHE, files_for


def profile(fit, X, y):
    """The event of each run of a node, in all the sessions of a fit."""
    sessions, plain = [], onnxruntime.InferenceSession
    with tempfile.TemporaryDirectory() as folder:

        def profiled(model, options, *arguments, **settings):
            options.enable_profiling = True
            options.profile_file_prefix = f"{folder}/{len(sessions)}"
            sessions.append(plain(model, options, *arguments, **settings))
            return sessions[-1]

        with patch("onnxruntime.InferenceSession", profiled):
            fit(X, y)
        events = [e for s in sessions for e in json.loads(Path(s.end_profiling()).read_text())]
    # A Scan's time is that of the nodes in it, which have events of their own.
    return [e for e in events if e["cat"] == "Node" and e["args"]["op_name"] != "Scan"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--shapes", action="store_true", help="tell operands' shapes apart")
    parser.add_argument("--lines", type=int, default=12)
    options = parser.parse_args()

    case = CASES[options.case].resized(options.steps, 1)
    fit = onnxcustom(case, files_for(case, CACHE)[0])
    times, runs = Counter(), Counter()
    for event in profile(fit, *(texts.sample(case, CACHE) if case.has_text else case.data())):
        name, operands = event["args"]["op_name"], event["args"]["input_type_shape"]
        if options.shapes:
            name += "".join(f" {shape}" for operand in operands for shape in operand.values())
        times[name] += event["dur"]
        runs[name] += 1
    print(f"{times.total() / 1e6:.2f} s in {runs.total():,} runs of nodes")
    for name, time in times.most_common(options.lines):
        print(f"{time / times.total():6.1%} {runs[name]:7,} x {name}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main()
