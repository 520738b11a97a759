"""Instruction-tune the 4-bit SmolLM2-135M to say in one line what a function does, beside PEFT.

The answers are the first lines of docstrings by the developers of scikit-learn and SciPy
(BSD 3-Clause), read from the installed libraries. The model's folder is made by

    python -m onnxruntime_genai.models.builder -m HuggingFaceTB/SmolLM2-135M-Instruct \\
        -p int4 -e cpu -o smollm2-int4

With ``--peer``, PEFT trains the float model on the same batches, from the same first adapters.
"""

import argparse
import importlib
import inspect
import tempfile

import numpy as np

from onnxcustom import LoRA, OnnxLanguageModel

MODULES = ["scipy.linalg", "scipy.signal", "scipy.stats", "sklearn.datasets", "sklearn.metrics"]
BATCH, RATE = 4, 1e-3


def conversations():
    """One for each public function whose docstring opens with a short sentence."""
    chats = []
    for module in MODULES:
        for name, function in inspect.getmembers(
            importlib.import_module(module), inspect.isroutine
        ):
            line = " ".join((inspect.getdoc(function) or "").split("\n\n")[0].split())
            if not name.startswith("_") and line.endswith(".") and len(line) < 80:
                question = {"role": "user", "content": f"What does {module}.{name} do?"}
                chats.append([question, {"role": "assistant", "content": line}])
    return [chats[i] for i in np.random.default_rng(0).permutation(len(chats))]


def peer(name, adapter, train, test):
    """PEFT's loss of a held-out token, before and after."""
    import peft
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = peft.PeftModel.from_pretrained(base, adapter, is_trainable=True)

    def batch(chats):
        ids, labels = [], []
        for chat in chats:
            prompt = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True)[
                "input_ids"
            ]
            answer = [*tokenizer(chat[1]["content"])["input_ids"], tokenizer.eos_token_id]
            ids.append(torch.tensor(prompt + answer))
            labels.append(torch.tensor([-100] * len(prompt) + answer))
        pad = torch.nn.utils.rnn.pad_sequence  # on the right, where no token can see it
        return {"input_ids": pad(ids, True), "labels": pad(labels, True, -100)}

    with torch.no_grad():
        before = model(**batch(test)).loss.item()
    optimizer = torch.optim.Adam(model.parameters(), RATE)
    for start in range(0, len(train), BATCH):
        optimizer.zero_grad()
        model(**batch(train[start : start + BATCH])).loss.backward()
        optimizer.step()
    with torch.no_grad():
        return before, model(**batch(test)).loss.item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="the folder that the builder made")
    parser.add_argument("--rows", type=int, default=64, help="conversations to train on")
    parser.add_argument("--peer", nargs="?", const="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--output", help="a folder for the tuned model")
    options, chats = parser.parse_args(), conversations()
    test, train = chats[: options.rows // 4], chats[-options.rows :]
    question = test[0][:1]

    learner = OnnxLanguageModel(LoRA(options.model, rank=8), random_state=0, warm_start=True)
    learner.set_params(batch_size=BATCH, learning_rate=RATE, shuffle=False, max_iter=0).fit(train)
    print(question[0]["content"])
    print(f"before: {-learner.score(test):.3f}", learner.generate([question], 24))
    with tempfile.TemporaryDirectory() as first:
        learner.save_adapter(first)
        learner.set_params(max_iter=1).fit(train)
        print(f"after: {-learner.score(test):.3f}", learner.generate([question], 24))
        if options.output:
            learner.export(options.output)
        if options.peer:
            print(
                "PEFT before: {:.3f}, after: {:.3f}".format(*peer(options.peer, first, train, test))
            )


if __name__ == "__main__":
    main()
