import subprocess
import sys
from pathlib import Path

DOC = Path(__file__).parents[2] / "_doc"


def test_the_page_of_operators_is_current():
    # In a process of its own, where no other test has registered a rule.
    page = subprocess.check_output([sys.executable, DOC / "make_operator_table.py"], text=True)
    assert page == (DOC / "operators.md").read_text(), (
        "run: python _doc/make_operator_table.py > _doc/operators.md"
    )
