import errno
import os
import stat
from contextlib import nullcontext

import pytest

from onnxcustom.atomic import writing_file, writing_folder

OLD = {"key": "old", "sub/data": "old", "notes": "mine"}
NEW = {"key": "new", "sub/data": "new", "more": "new"}


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def contents(folder):
    files = filter(os.path.isfile, folder.rglob("*"))
    return {path.relative_to(folder).as_posix(): path.read_text() for path in files}


def test_a_file_is_replaced_only_once_it_is_whole(tmp_path):
    (path := tmp_path / "file").write_text("old")
    path.chmod(0o640)
    with pytest.raises(KeyboardInterrupt), writing_file(path) as file:
        file.write(b"ne")
        raise KeyboardInterrupt
    assert contents(tmp_path) == {"file": "old"}
    with writing_file(path) as file:
        file.write(b"new")
    assert contents(tmp_path) == {"file": "new"}
    assert path.stat().st_mode & 0o777 == 0o640


def test_a_new_folder_appears_whole_or_not_at_all(tmp_path):
    with pytest.raises(KeyboardInterrupt), writing_folder(tmp_path / "new", "key") as draft:
        fill(draft, NEW)
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())
    with writing_folder(tmp_path / "new", "key") as draft:
        fill(draft, NEW)
        assert not (tmp_path / "new").exists()
    assert contents(tmp_path / "new") == NEW


@pytest.mark.parametrize("failing", range(6))
def test_a_folder_is_never_a_usable_mix_and_is_restored_after_an_error(
    tmp_path, monkeypatch, failing
):
    fill(tmp_path, OLD)
    rename, seen = os.replace, []

    def replace(source, target):
        seen.append({k: v for k, v in contents(tmp_path).items() if not k.startswith(".")})
        if len(seen) == failing + 1:
            raise OSError("the disk has gone")
        rename(source, target)

    monkeypatch.setattr(os, "replace", replace)
    try:
        with writing_folder(tmp_path, "key") as draft:
            fill(draft, NEW)
    except OSError:
        assert contents(tmp_path) == OLD
    else:
        assert failing == 5 and contents(tmp_path) == OLD | NEW
    assert all(state == OLD or "key" not in state for state in seen)


@pytest.mark.parametrize("code", [errno.EINVAL, errno.ENOTSUP, errno.EIO])
def test_a_file_system_need_not_be_able_to_sync_a_folder(tmp_path, monkeypatch, code):
    def fsync(descriptor, real=os.fsync):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(code, os.strerror(code))
        real(descriptor)

    monkeypatch.setattr(os, "fsync", fsync)
    fails = pytest.raises(OSError, match="Input/output") if code == errno.EIO else nullcontext()
    with fails, writing_folder(tmp_path / "new", "key") as draft:
        fill(draft, NEW)
    assert contents(tmp_path / "new") == ({} if code == errno.EIO else NEW)
