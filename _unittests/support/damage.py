"""Damaged copies of files, and a child process in which to see what the library makes of them."""

import copy
import hashlib
import json
import multiprocessing
import os
import signal
import sys
import traceback
import warnings
from pathlib import Path

import onnx
import pytest
from google.protobuf.message import Message

import onnxcustom
from onnxcustom.exceptions import CheckpointError, ConvergenceError, UnsupportedModelError

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs fork, /proc and a memory cap")
OURS = (ValueError, UnsupportedModelError, CheckpointError, ConvergenceError)
SPARE_BYTES, CPU_SECONDS = 1 << 30, 20
NUMBERS = (0, 1, -1, 2, 3, 5, 7, -7, 16, 100, 2**31 - 1, -(2**31), 2**40, 2**63 - 1)
FLOATS = (0.0, -1.0, 0.5, 1e30, float("inf"), float("nan"))


def with_damaged_bytes(data, random):
    """Cut short; or with flipped bits, other bytes, a gap or a repeat."""
    data, at, count = bytearray(data), random.randrange(len(data)), random.randint(1, 8)
    match random.randrange(6):
        case 0:
            del data[at:]
        case 1:
            del data[at : at + count]
        case 2:
            data[at:at] = data[at : at + count]
        case 3:
            data[at] = random.randrange(256)
        case _:
            data[at] ^= 1 << random.randrange(8)
    return bytes(data)


def with_damaged_field(model, random):
    """A copy of a model in which one field is dropped, repeated, or given another value."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    places = list(_fields(model))
    # The kind first, or else nearly all the damage would be to the names of tensors.
    kind = random.choice(sorted({field.full_name for _, field in places}))
    owner, field = random.choice([place for place in places if place[1].full_name == kind])
    value = getattr(owner, field.name)
    if isinstance(value, Message) or random.random() < 0.1:
        owner.ClearField(field.name)
    elif isinstance(value, str | bytes | int | float):
        _try(setattr, owner, field.name, _another(value, field, places, random))
    elif (draw := random.random()) < 0.2:
        value.append(random.choice(value))
    elif draw < 0.4 or isinstance(value[0], Message):
        del value[random.randrange(len(value))]
    else:
        at = random.randrange(len(value))
        _try(value.__setitem__, at, _another(value[at], field, places, random))
    return model


def _fields(message):
    for field, value in message.ListFields():
        yield message, field
        if field.message_type:
            for inner in [value] if isinstance(value, Message) else value:
                yield from _fields(inner)


def _another(value, field, places, random):
    if isinstance(value, bytes):
        return with_damaged_bytes(value or b"?", random)
    if isinstance(value, float):
        return random.choice(FLOATS)
    if isinstance(value, int):
        return random.choice((*NUMBERS, value + 1, value - 1, random.randrange(30)))
    if field.name == "op_type":
        return random.choice(sorted({schema.name for schema in onnx.defs.get_all_schemas()}))
    names = (getattr(owner, other.name) for owner, other in places if other.name == field.name)
    listed = (name for item in names for name in ([item] if isinstance(item, str) else item))
    flat = {name for name in listed if isinstance(name, str)}
    return random.choice([*sorted(flat), "", "stranger"])


def _try(setter, *arguments):
    try:
        setter(*arguments)
    except ValueError:  # the field's type cannot hold it
        setter(*arguments[:-1], 1)


def with_damaged_json(text, random):
    """The JSON with one value dropped, repeated, or replaced."""
    root = [json.loads(text)]
    places, pending = [], [root]
    while pending:
        holder = pending.pop()
        for key in list(holder) if isinstance(holder, dict) else range(len(holder)):
            places.append((holder, key))
            pending += [holder[key]] * isinstance(holder[key], list | dict)
    (holder, key), (other, other_key) = random.choices(places, k=2)
    if (draw := random.random()) < 0.2 and holder is not root:
        del holder[key]
    elif draw < 0.25 and isinstance(holder, list):
        holder.insert(key, holder[key])
    elif draw < 0.5:
        holder[key] = copy.deepcopy(other[other_key])
    elif draw < 0.7:
        holder[key] = random.choice(NUMBERS + FLOATS)
    else:
        texts = ("", "stranger", "<f2", "<f8", "<i8", "|O", "<U1", "|V4", "float64")
        holder[key] = random.choice((None, True, [], {}, {"dict": []}, {"tuple": []}, *texts))
    return json.dumps(root[0]).encode()


def resealed(body):
    """A checkpoint file with this content and the right checksum."""
    return body + hashlib.sha256(body).digest()


def outcomes(attempt, cases):
    """What comes of `attempt(case)` for each case: "success", "refused: ..." or "FAULT: ...".

    They run in a child with little memory to spare, and with a limit on each one's CPU time.
    """
    context, cases, found = multiprocessing.get_context("fork"), list(cases), []
    while len(found) < len(cases):
        reader, writer = context.Pipe(duplex=False)
        child = context.Process(target=_work, args=(attempt, cases[len(found) :], writer))
        child.start()
        writer.close()
        try:
            while len(found) < len(cases):
                found.append(reader.recv() if reader.poll(600) else child.kill() or "FAULT: hung")
        except EOFError:
            child.join()
            found.append(f"FAULT: the process ended with {child.exitcode}")
        finally:
            child.kill()
            child.join()
    return dict(zip(cases, found))


def _work(attempt, cases, writer):
    import resource

    warnings.simplefilter("ignore")
    used = int(Path("/proc/self/statm").read_text().split()[0]) * os.sysconf("SC_PAGE_SIZE")
    resource.setrlimit(resource.RLIMIT_AS, (used + SPARE_BYTES, resource.RLIM_INFINITY))
    for case in cases:
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # which ends the process
        try:
            attempt(case)
            writer.send("success")
        except Exception as error:
            writer.send(judged(error))


def judged(error):
    """A refusal or a fault. NumPy raises ValueError too; ours come from a ``raise`` of ours."""
    frames = traceback.extract_tb(error.__traceback__)
    inside = [frame for frame in frames if frame.filename.startswith(onnxcustom.__path__[0])]
    if type(error) in OURS and frames[-1] in inside and frames[-1].line.startswith("raise"):
        return f"refused: {type(error).__name__}: {error}"
    where = " > ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in inside[-3:])
    return f"FAULT: {type(error).__name__} at {where}: {str(error)[:300]}"
