"""`onnxcustom.datasets`. A folder of that name here would hide Hugging Face's package."""

import json
import re

import pytest

from onnxcustom.datasets import load_chats, load_image_folder

CHAT = [{"role": "user", "content": "é\u2028?"}, {"role": "assistant", "content": "oui\r\n"}]
ROWS = [{"messages": CHAT, "id": 7}, {"prompt": "a", "completion": "b"}, CHAT]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        "\n".join(LINES),
        "\r\n" + "\r\n \r\n".join(LINES) + "\r\n\r\n",
        "\n\ufeff".join(LINES),
        json.dumps(ROWS, indent=2),
        "\n".join(json.dumps(row, indent=2) for row in ROWS),
    ],
)
def test_chats_come_as_they_are(tmp_path, text, encoding):
    (path := tmp_path / "chats").write_bytes(text.encode(encoding))
    assert load_chats(path) == ROWS


@pytest.mark.parametrize("row", ROWS)
def test_a_file_of_one_line_is_one_row(tmp_path, row):
    (path := tmp_path / "chats.jsonl").write_text(json.dumps(row))
    assert load_chats(path) == [row]


@pytest.mark.parametrize(
    ("lines", "line"),
    [
        ([LINES[0], "", '{"messages": [{"content": "hi"}]}'], 3),
        (["[", LINES[0] + ",", "", '{"question": "hi"}', "]"], 4),
        ([LINES[0], LINES[1][:-1], LINES[0]], 2),
        ([LINES[0], LINES[1][:-1], ""], 2),
        ([LINES[0], '{"messages": [', LINES[0], LINES[0]], 2),
        (["[", LINES[0], LINES[1], "]"], 3),
        ([LINES[1], "null"], 2),
        ([LINES[1], '{"prompt": "a", "response": "b"}'], 2),
        ([LINES[1], json.dumps(CHAT[:1])], 2),
        ([LINES[1], json.dumps([*CHAT, {"role": "asistant", "content": "a"}])], 2),
    ],
)
def test_a_bad_row_is_found_by_its_line(tmp_path, lines, line):
    (path := tmp_path / "chats").write_bytes("\r\n".join(lines).encode())
    with pytest.raises(ValueError, match=re.escape(f"{path}, line {line}: ")):
        load_chats(path)


@pytest.mark.parametrize(("data", "message"), [(b"\n", "no rows"), (b'"a"\n"\xe9"', "2: .*UTF-8")])
def test_a_file_without_readable_rows_is_refused(tmp_path, data, message):
    (path := tmp_path / "chats").write_bytes(data)
    with pytest.raises(ValueError, match=message):
        load_chats(path)


def lay_out(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(b"...")
    return root


@pytest.mark.filterwarnings("error")
def test_stray_files_are_no_images(tmp_path):
    images = ["cafe\u0301/1.webp", "cat/2.JPG", "cat/young/1.png", "dog.jpg/1.jpeg"]
    strays = [".DS_Store", "README", "cat/Thumbs.db", "cat/._2.JPG", "cat/labels.txt"]
    strays += [".ipynb_checkpoints/1.png", "cat/.ipynb_checkpoints/2.png", "__MACOSX/cat/2.JPG"]
    (lay_out(tmp_path, *images, *strays) / "cat/loop").symlink_to(tmp_path)
    X, y = load_image_folder(str(tmp_path))
    assert [tmp_path / name for name in images] == X
    assert y.tolist() == ["caf\u00e9", "cat", "cat", "dog.jpg"]


@pytest.mark.parametrize("name", ["bird/notes.txt", "3.jpg", "cat/4.HEIC"])
def test_what_is_left_out_is_named(tmp_path, name):
    with pytest.warns(UserWarning, match=name.removesuffix("/notes.txt")):
        _, y = load_image_folder(lay_out(tmp_path, "cat/1.jpg", "train/1.jpg", name))
    assert y.tolist() == ["cat", "train"]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["train/cat/1.jpg", "Val/cat/1.jpg", "extra/1.jpg"], "splits"),
        (["train/cat/1.jpg", "train/dog/1.jpg"], "splits"),
        (["train/1.jpg", "test/2.jpg"], "splits"),
        (["1.jpg", "2.jpg"], "no subfolder"),
    ],
)
def test_a_folder_without_classes_is_refused(tmp_path, names, message):
    with pytest.raises(ValueError, match=message):
        load_image_folder(lay_out(tmp_path, *names))


def test_an_empty_image_is_named(tmp_path):
    (lay_out(tmp_path, "cat/1.jpg", "dog/1.jpg") / "dog/2.jpg").touch()
    with pytest.raises(ValueError, match=r"2\.jpg' is empty"):
        load_image_folder(tmp_path)
