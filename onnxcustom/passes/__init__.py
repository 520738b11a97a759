"""Rewrites of a graph. `onnxcustom.compiler.pipeline` says which run, and in what order."""
