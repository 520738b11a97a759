"""Data-parallel training on MPI, through mpi4py."""

from onnxcustom.integrations.mpi._estimator import DataParallel

__all__ = ["DataParallel"]
