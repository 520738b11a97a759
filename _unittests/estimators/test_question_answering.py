"""Start and end positions, against the loss and the gradient of transformers."""

import io
import pickle

import numpy as np
import pytest
import torch
import transformers
from numpy.testing import assert_allclose

from onnxcustom import OnnxLearner

SGD = {"optimizer": "sgd", "learning_rate": 1.0, "max_iter": 1, "tol": None, "shuffle": False}
SHORT, LONG = [[2, 5, 6, 3], [2, 7, 3]], [[2, 4, 5, 6, 7, 8, 9, 3], [2, 9, 3], [2, 8, 7, 6, 3]]


@pytest.fixture(scope="module")
def models():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 10}
    config = transformers.BertConfig(**sizes, num_attention_heads=2, initializer_range=0.5)
    module, file = transformers.BertForQuestionAnswering(config).eval(), io.BytesIO()
    inputs, outputs = ["input_ids", "attention_mask"], ["start_logits", "end_logits"]
    ids = torch.tensor([[2, 5, 3], [2, 3, 0]])
    torch.onnx.export(
        module,
        (ids, (ids > 0).long()),
        file,
        input_names=inputs,
        output_names=outputs,
        dynamic_axes={name: {0: "N", 1: "T"} for name in inputs + outputs},
        dynamo=False,
    )
    return module, file.getvalue()


def targets(starts, ends):
    return {"start_logits": starts, "end_logits": ends}


def padded(rows, *, left=False):
    ids = np.array(
        [np.pad(row, (10 - len(row), 0) if left else (0, 10 - len(row))) for row in rows]
    )
    return {"input_ids": ids, "attention_mask": (ids > 0).astype(int)}


def by_transformers(module, rows, starts, ends):
    """Twice its loss, which halves the sum. Each row runs alone, as it would count padding."""
    total = 0
    for output, own in enumerate([starts, ends]):
        kept = [(row, at) for row, at in zip(rows, own) if 0 <= at < len(row)]
        for row, at in kept:
            found = module(torch.tensor([row]))[output]
            total += torch.nn.functional.cross_entropy(found, torch.tensor([at])) / len(kept)
    return total


@pytest.mark.parametrize("form", [list, padded])
@pytest.mark.parametrize(
    "y", [([6, 1, 2], [7, 1, 4]), ([6, 1, 5], [30, 4, 4]), ([1, -100, 0],) * 2]
)
def test_padding_and_positions_beyond_the_text_do_not_count(models, form, y):
    module, model = models
    start = OnnxLearner(model, **SGD | {"max_iter": 0}).fit(form(SHORT), targets([1, 1], [2, 1]))
    learner = pickle.loads(pickle.dumps(start)).partial_fit(form(LONG), targets(*y))
    module.zero_grad()
    (loss := by_transformers(module, LONG, *y)).backward()
    assert learner.loss_curve_[-1] == pytest.approx(loss.item(), rel=1e-5)
    assert -start.score(form(LONG), targets(*y)) == pytest.approx(loss.item(), rel=1e-5)
    name = "bert.embeddings.word_embeddings.weight"
    weight = module.get_parameter(name)
    assert_allclose(weight.detach().numpy() - learner.weights_[name], weight.grad, atol=1e-4)


def test_the_loss_is_twice_that_of_transformers_where_no_row_is_padded(models):
    (module, model), ids, y = models, [LONG[0], LONG[0][::-1]], ([1, 3], [99, 5])
    starts, ends = map(torch.tensor, y)
    loss = module(torch.tensor(ids), start_positions=starts, end_positions=ends).loss
    learner = OnnxLearner(model, **SGD).fit(ids, targets(*y))
    assert learner.loss_curve_[0] == pytest.approx(2 * loss.item(), rel=1e-5)


def test_longer_texts_are_validated_and_padding_is_never_predicted(models):
    learner = OnnxLearner(models[1], accumulate=2, batch_size=1, **SGD)
    learner.fit(SHORT, targets([1, 1], [2, 1]), X_val=LONG, y_val=targets([6, 1, 2], [7, 1, 4]))
    assert learner.classes_ == {}
    for X in (LONG, padded(LONG), padded(LONG, left=True)):
        found = learner.predict(X)["end_logits"]
        assert np.isfinite(found).sum(axis=1).tolist() == [8, 3, 5]
    with pytest.raises(ValueError, match="negative position"):
        learner.partial_fit(SHORT, targets([1, -1], [2, 1]))
    with pytest.raises(ValueError, match="plain log loss"):
        OnnxLearner(models[1], loss="hinge").fit(SHORT, targets([1, 1], [2, 1]))
