"""Teach a 4-bit SmolLM2 some made-up facts, and have onnxruntime-genai answer from the export.

Needs ``onnxruntime-genai``, and the folder that its builder writes:

    python -m onnxruntime_genai.models.builder -m HuggingFaceTB/SmolLM2-135M-Instruct \\
        -p int4 -e cpu -o smollm2-int4 --extra_options hf_token=false
"""

import argparse

import numpy as np
import onnxruntime_genai as genai

from onnxcustom import LoRA, OnnxClassifier

FACTS = {
    "Where is the spare key?": "Under the blue flowerpot.",
    "When does the ferry leave?": "At a quarter past nine.",
    "What is the boat called?": "The Patient Heron.",
}
PROMPT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
IGNORED = -100


def examples(tokenizer):
    """The tokens, padded on the right; and the next token, wherever that is part of an answer."""
    pairs = [
        (tokenizer.encode(PROMPT.format(question)), tokenizer.encode(f"{answer}<|im_end|>"))
        for question, answer in FACTS.items()
    ]
    ids = np.zeros((len(pairs), max(len(a) + len(b) for a, b in pairs)), np.int64)
    mask, y = np.zeros_like(ids), np.full_like(ids, IGNORED)
    for row, (prompt, answer) in enumerate(pairs):
        end = len(prompt) + len(answer)
        ids[row, :end], mask[row, :end] = [*prompt, *answer], 1
        y[row, len(prompt) - 1 : end - 1] = answer
    return {"input_ids": ids, "attention_mask": mask}, y


def report(when, folder):
    tokenizer, right = genai.Tokenizer(model := genai.Model(folder)), 0
    for question, expected in FACTS.items():
        prompt, settings = tokenizer.encode(PROMPT.format(question)), genai.GeneratorParams(model)
        settings.set_search_options(max_length=len(prompt) + 12, do_sample=False)
        generator = genai.Generator(model, settings)
        generator.append_tokens(prompt)
        while not generator.is_done():
            generator.generate_next_token()
        answer = tokenizer.decode(generator.get_sequence(0)[len(prompt) :])
        right += answer == expected
        print(f"  {question} {answer!r}")
    print(f"{when}: {right} of {len(FACTS)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="the builder's folder")
    parser.add_argument("--output", default="smollm2-tuned", help="the folder to export to")
    parser.add_argument("--steps", type=int, default=20)
    arguments = parser.parse_args()
    report("before", arguments.model)

    adapted = LoRA(arguments.model, targets=["q_proj", "v_proj", "down_proj"])
    learner = OnnxClassifier(adapted, output="logits", learning_rate=1e-3, tol=None, random_state=0)
    learner.set_params(batch_size=len(FACTS), max_iter=arguments.steps)
    learner.fit(*examples(genai.Tokenizer(genai.Model(arguments.model))))
    print(f"the loss fell from {learner.loss_curve_[0]:.2f} to {learner.loss_curve_[-1]:.2f}")

    learner.export(arguments.output)
    report("after", arguments.output)


if __name__ == "__main__":
    main()
