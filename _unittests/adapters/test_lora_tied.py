"""An output layer that is tied to the embedding is adapted alone, as in PEFT."""

import numpy as np
import peft
import pytest
import torch

from onnxcustom import LoRA

from support import normal, parse, run
from support.fitting import classifier, close, cross_entropy, stored, torch_fit, torch_run

IDS = np.arange(24).reshape(8, 3) % 12
NEXT = (IDS + 5) % 12
CODES, SCALE = (30 * normal(12, 4)).astype(np.int8), np.float32(1 / 32)
FORMS = {
    "transposed for the layer": ("t = Transpose(words)", "words", {"words": CODES * SCALE}),
    "transposed for the lookup": ("rows = Transpose(t)", "rows", {"t": (CODES * SCALE).T.copy()}),
    "int8": (
        "f = Cast<to=1>(codes)  words = Mul(f, scale)  t = Transpose(words)",
        *("words", {"codes": CODES, "scale": SCALE}),
    ),
}


def tied(form):
    before, rows, weights = FORMS[form]
    text = f"""g (int64[N,T] x) => (float[N,T,12] y) {{ {before}
        ["/embed_tokens/Gather"] e = Gather({rows}, x)  h = Tanh(e)
        ["/lm_head/MatMul"] y = MatMul(h, t) }}"""
    return parse(text, **weights)


class Tied(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed_tokens = torch.nn.Embedding.from_pretrained(torch.tensor(CODES * SCALE))
        self.lm_head = torch.nn.Linear(4, 12, bias=False)
        self.lm_head.weight = self.embed_tokens.weight

    def forward(self, x):
        return self.lm_head(self.embed_tokens(x).tanh())


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("targets", [["lm_head"], ["lm_head", "embed_tokens"]], ids="+".join)
@pytest.mark.parametrize("form", FORMS)
def test_it_trains_and_exports_as_peft_does(form, targets, tmp_path):
    first = classifier(LoRA(tied(form), 2, 2, targets), max_iter=0).fit(IDS, NEXT)
    first.save_adapter(tmp_path)
    theirs = peft.PeftModel.from_pretrained(Tied(), tmp_path, is_trainable=True)
    torch_fit(theirs, torch.optim.SGD(theirs.parameters(), 0.1), IDS, NEXT, cross_entropy)
    expected = torch_run(theirs, IDS)

    learner = classifier(LoRA(tied(form), adapter=tmp_path)).fit(IDS, NEXT)
    close(learner.predict_proba(IDS), torch.tensor(expected).softmax(-1))
    for mode in ("auto", "branch", "inputs"):
        close(run(export := learner.to_onnx(mode), {"x": IDS})["y"], expected)
        copies = sum(array.size == CODES.size for array in stored(export).values())
        assert copies == 1 + (mode == "auto" and form != "int8")
