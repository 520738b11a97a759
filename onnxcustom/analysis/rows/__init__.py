"""Which axis of each value holds the rows of a batch, or that rows meet there.

It is an abstract interpretation: each operator's rule gives a fact about its outputs from the
facts about its inputs. Where no rule proves otherwise, rows are taken to meet.
"""

from onnxcustom.analysis.rows.facts import BATCH, FREE, Along, Fact, Meeting
from onnxcustom.analysis.rows.interpreter import RowAnalysis

__all__ = ["BATCH", "FREE", "Along", "Fact", "Meeting", "RowAnalysis"]
