"""Compare ``OnnxSeq2Seq().fit`` with transformers, whose rate is picked from a grid.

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
    "whisper": ("openai/whisper-tiny", [1e-5, 1e-4]),
    "t5": ("google-t5/t5-small", [3e-4, 1e-3]),
}


def ours(folder: str, rows: list, began: float, **settings) -> dict:
    from onnxcustom import OnnxSeq2Seq

    X, X_test, y, y_test = rows
    language = "en" if "whisper" in folder else None
    fitted = OnnxSeq2Seq(folder, language=language, random_state=0, **settings).fit(X, y)
    found = {"seconds": time.perf_counter() - began, "score": fitted.score(X_test, y_test)}
    return found | {name: fitted.settings_[name] for name in ("batch_size", "max_iter")}


def theirs(
    name: str, rows: list, began: float, rate: float, batch_size: int, max_iter: int
) -> dict:
    import torch
    import transformers

    X, X_test, y, y_test = rows
    torch.manual_seed(0)
    is_speech = "whisper" in name
    how = {"language": "en", "task": "transcribe"} if is_speech else {}
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, **how)
    kind = "AutoModelForSpeechSeq2Seq" if is_speech else "AutoModelForSeq2SeqLM"
    model = getattr(transformers, kind).from_pretrained(name).train()
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name) if is_speech else None

    def read(some: list[str]) -> dict:
        if extractor is None:
            return tokenizer(some, padding=True, return_tensors="pt")
        import soundfile
        import soxr

        clips = [soxr.resample(*soundfile.read(path, dtype="float32"), 16000) for path in some]
        return extractor(clips, sampling_rate=16000, return_tensors="pt")

    batches = [part for _ in range(max_iter) for part in torch.randperm(len(X)).split(batch_size)]
    optimizer = torch.optim.AdamW(model.parameters(), rate, weight_decay=0, fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(
        optimizer, len(batches) // 10, len(batches)
    )
    for part in batches:
        tokens = tokenizer([y[i] for i in part], padding=True, return_tensors="pt")
        labels = tokens.input_ids.masked_fill(tokens.attention_mask == 0, -100)[:, is_speech:]
        model(**read([X[i] for i in part]), labels=labels.contiguous()).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step(), schedule.step(), optimizer.zero_grad()
    seconds, texts = time.perf_counter() - began, []
    for start in range(0, len(X_test), 16):
        ids = model.eval().generate(**read(X_test[start : start + 16]), max_new_tokens=120, **how)
        texts += [text.strip() for text in tokenizer.batch_decode(ids, skip_special_tokens=True)]
    from rapidfuzz.distance.Levenshtein import distance

    return {
        "seconds": seconds,
        "score": 1 - sum(map(distance, texts, y_test)) / sum(map(len, y_test)),
    }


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
        name, rates = JOBS[job]
        rows = data.unpunctuated(160, 100)
        if job == "whisper":
            rows = data.split(*data.prescriptions(72), rows=24, test=48)
        folder = models.by_optimum(name)
        print(job, "as it came", run("ours", folder, rows, max_iter=0)["score"], flush=True)
        print(job, "ours", found := run("ours", folder, rows), flush=True)
        pace = {key: found[key] for key in ("batch_size", "max_iter")}
        for rate in rates:
            print(
                job, "transformers", rate, run("theirs", name, rows, rate=rate, **pace), flush=True
            )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--run"]:
        function, arguments, settings = json.loads(sys.argv[2])
        print(json.dumps(globals()[function](*arguments, time.perf_counter(), **settings)))
    else:
        main()
