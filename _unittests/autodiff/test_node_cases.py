"""ONNX's own node cases, against finite differences."""

import pytest

from onnxcustom.autodiff import registry

from support import node_cases, untraced


@pytest.fixture(scope="module")
def verdicts():
    with untraced():
        return node_cases.verdicts()


@pytest.mark.parametrize("sizes", ["fixed", "symbolic"])
def test_none_is_wrong_and_nearly_all_are_right(verdicts, sizes):
    results = verdicts[sizes]
    missed = {name: result for name, result in results.items() if result[0] != "right"}
    assert {name for name, (outcome, _) in missed.items() if outcome != "refused"} == set()
    assert len(results) > 1000
    assert len(missed) <= 0.03 * len(results), missed


def test_a_rule_that_is_off_by_three_percent_is_caught(monkeypatch):
    monkeypatch.setitem(registry.RULES, ("", "Exp"), lambda node, g: 1.03 * g * node.output)
    outcomes = {outcome for outcome, _ in node_cases.verdicts("test_exp_")["fixed"].values()}
    assert outcomes == {"wrong"}
