"""Compare ``OnnxSeq2Seq`` and ``OnnxCTC`` with transformers, whose rate is picked from a grid.

The peer gets the batch size and the epochs that we chose, with its trainer's usual AdamW, clipping
and linear decay. Each fit has a new process, and is timed from before its imports to its last step.
The grid's best is picked on the reported rows, which favours it.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parent / "defaults"))
JOBS = {
    "whisper": ("openai/whisper-tiny", "AutoModelForSpeechSeq2Seq", [1e-5, 1e-4]),
    "t5": ("google-t5/t5-small", "AutoModelForSeq2SeqLM", [3e-4, 1e-3]),
    "wav2vec2": ("facebook/wav2vec2-base-960h", "AutoModelForCTC", [3e-5, 1e-4]),
}
"""Each job's repository, its class in transformers, and the rates that are tried there."""


def ours(job: str, folder: str, rows: list, began: float, **settings) -> dict:
    from onnxcustom import OnnxCTC, OnnxSeq2Seq

    X, X_test, y, y_test = rows
    settings |= {"language": "en"} if job == "whisper" else {}
    learner = OnnxCTC if job == "wav2vec2" else OnnxSeq2Seq
    fitted = learner(folder, random_state=0, **settings).fit(X, y)
    found = {"seconds": time.perf_counter() - began, "score": fitted.score(X_test, y_test)}
    return found | {name: fitted.settings_[name] for name in ("batch_size", "max_iter")}


def theirs(job: str, rows: list, began: float, rate: float, batch_size: int, max_iter: int) -> dict:
    import torch
    import transformers

    X, X_test, y, y_test = rows
    torch.manual_seed(0)
    name, kind, _ = JOBS[job]
    how = {"language": "en", "task": "transcribe"} if job == "whisper" else {}
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, **how)
    # This checkpoint lacks the vector that SpecAugment puts in masked frames.
    changes = {"ctc_loss_reduction": "mean", "mask_time_prob": 0.0} if job == "wav2vec2" else {}
    model = getattr(transformers, kind).from_pretrained(name, **changes).train()
    if job == "wav2vec2":
        model.freeze_feature_encoder()
    extractor = None if job == "t5" else transformers.AutoFeatureExtractor.from_pretrained(name)

    def read(some: list[str]) -> dict:
        if extractor is None:
            return tokenizer(some, padding=True, return_tensors="pt")
        import soundfile
        import soxr

        clips = [soxr.resample(*soundfile.read(path, dtype="float32"), 16000) for path in some]
        padding = "max_length" if job == "whisper" else True
        return extractor(clips, sampling_rate=16000, padding=padding, return_tensors="pt")

    def write(some: list[str]) -> list[str]:
        if job == "wav2vec2":
            return tokenizer.batch_decode(model(**read(some)).logits.argmax(-1))
        ids = model.generate(**read(some), max_new_tokens=120, **how)
        return [text.strip() for text in tokenizer.batch_decode(ids, skip_special_tokens=True)]

    batches = [part for _ in range(max_iter) for part in torch.randperm(len(X)).split(batch_size)]
    optimizer = torch.optim.AdamW(model.parameters(), rate, weight_decay=0, fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(
        optimizer, len(batches) // 10, len(batches)
    )
    for part in batches:
        tokens = tokenizer([y[i] for i in part], padding=True, return_tensors="pt")
        labels = tokens.input_ids.masked_fill(tokens.attention_mask == 0, -100)
        labels = labels[:, job == "whisper" :]  # the model adds the start token itself
        model(**read([X[i] for i in part]), labels=labels.contiguous()).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step(), schedule.step(), optimizer.zero_grad()
    seconds = time.perf_counter() - began
    from rapidfuzz.distance.Levenshtein import distance

    model.eval().requires_grad_(False)
    size = 1 if job == "wav2vec2" else 16  # it has no mask, and would hear the padding
    texts = [text for i in range(0, len(X_test), size) for text in write(X_test[i : i + size])]
    errors = sum(map(distance, texts, y_test))
    return {"seconds": seconds, "score": 1 - errors / sum(map(len, y_test))}


def run(function: str, *arguments, **settings) -> dict:
    request = json.dumps([function, arguments, settings], default=str)
    command = [sys.executable, __file__, "--run", request]
    return json.loads(subprocess.check_output(command).splitlines()[-1])


def main() -> None:
    import data
    import models

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(JOBS))
    for job in parser.parse_args().jobs:
        name, _, rates = JOBS[job]
        if job == "t5":
            rows = data.unpunctuated(160, 100)
        else:
            rows = data.dictation(in_capitals=job == "wav2vec2")
        folder = models.by_optimum(name)
        print(job, "as it came", run("ours", job, folder, rows, max_iter=0)["score"], flush=True)
        print(job, "ours", found := run("ours", job, folder, rows), flush=True)
        pace = {key: found[key] for key in ("batch_size", "max_iter")}
        for rate in rates:
            found = run("theirs", job, rows, rate=rate, **pace)
            print(job, "transformers", rate, found, flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--run"]:
        function, arguments, settings = json.loads(sys.argv[2])
        print(json.dumps(globals()[function](*arguments, time.perf_counter(), **settings)))
    else:
        main()
