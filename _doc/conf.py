"""Sphinx's settings. The build needs no network, runs no example and imports no extra."""

import sys
from pathlib import Path

import onnxcustom

sys.path.insert(0, str(Path(__file__).parent / "_sphinx"))

project = "onnxcustom"
release = onnxcustom.__version__
extensions = ["sphinx.ext.autodoc", "sphinx.ext.autosummary", "numpydoc", "myst_nb", "public_names"]
exclude_patterns = ["_sphinx", "bench", "examples", "**/.ipynb_checkpoints"]
templates_path = ["_sphinx/templates"]
nitpicky = True
nitpick_ignore = [("py:class", "onnxcustom.training.contrastive.EmbeddingLoss")]  # a private base
nitpick_ignore_regex = [("py:class", r"onnxcustom\.tasks\..*")]  # each estimator's own task
default_role = "py:obj"
smartquotes = False  # quotes in docstrings are those of Python strings

myst_heading_anchors = 3
nb_execution_mode = "off"  # the tests run the notebooks, whose outputs are stored

add_module_names = False
autodoc_member_order = "bysource"
autodoc_mock_imports = ["mpi4py", "onnxscript", "tensorboard", "torch"]
autodoc_typehints = "none"
numpydoc_show_class_members = False
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = project
html_static_path = ["_sphinx/static"]
html_css_files = ["manual.css"]
html_show_copyright = html_copy_source = False
