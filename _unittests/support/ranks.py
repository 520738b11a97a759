"""Running functions on the two ranks of an MPI job, on this machine."""

import os
import pickle
import runpy
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path


def launch(script, names, folder):
    """Call these functions of a script on each rank, with the rank and a folder.

    Gives the finished process, and by name what each rank returned or raised.
    """
    mpiexec = shutil.which("mpiexec", path=sysconfig.get_path("scripts")) or "mpiexec"
    python = [sys.executable, "-m", "mpi4py"]  # which ends the job if one rank's script fails
    command = [mpiexec, "-n", "2", *python, "-m", __name__, script, folder, *names]
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1]), "HYDRA_IFACE": "lo"}
    job = subprocess.run(command, env=env, capture_output=True, text=True, timeout=600)
    results = {
        name: [pickle.loads(path.read_bytes()) for path in sorted(folder.glob(f"{name}.?.pickle"))]
        for name in names
    }
    return job, results


def main(script, folder, *names):
    from mpi4py import MPI

    functions, rank = runpy.run_path(script), MPI.COMM_WORLD.rank
    for name in names:
        try:
            result = functions[name](rank, Path(folder))
        except Exception as error:
            result = error
        Path(folder, f"{name}.{rank}.pickle").write_bytes(pickle.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
