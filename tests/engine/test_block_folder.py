"""The files of the prompt cache."""

import errno
import os
import stat
import subprocess
import sys

import numpy as np
import pytest

from specjax.kv import disk
from specjax.kv.disk import HEADER, BlockFolder, Key

SIZE = 8192
ENTRY = HEADER.size + SIZE


def chain(letter, length):
    return [Key(place, bytes([ord(letter), 255 - place]) * 16) for place in range(length)]


def content(key):
    return np.frombuffer(key.digest * (SIZE // 32), np.uint8)


def store(folder, keys, used=1):
    for key in keys:
        folder.write(key, np.split(content(key), 2), used * 10**9)
    folder.flush()


def readable(folder, keys):
    found = list(folder.read(keys, SIZE))
    assert all((data == content(key)).all() for key, data in zip(keys, found, strict=False))
    return len(found)


@pytest.fixture
def folder(tmp_path):
    return BlockFolder(tmp_path / "prompts", 5 * ENTRY)


@pytest.mark.parametrize(
    "damage",
    [
        lambda own, other: b"",
        lambda own, other: own[:-1],
        lambda own, other: own[:-1] + b"?",
        lambda own, other: own[:12] + b"\2" + own[13:],  # a later version
        lambda own, other: own.replace(b"\0", b"\0\0", 1),
        lambda own, other: other,
    ],
)
def test_reading_stops_at_a_damaged_or_foreign_entry(folder, damage):
    store(folder, keys := chain("a", 3))
    assert readable(folder, keys) == 3
    first, second, _ = sorted(folder.path.iterdir())
    second.write_bytes(damage(second.read_bytes(), first.read_bytes()))
    assert readable(folder, keys) == 1


def test_the_format_is_version_1(folder):
    store(folder, [key := Key(7, b"\xab" * 32)])
    stored = (folder.path / f"00007-{'ab' * 32}.kv").read_bytes()
    size, checksum = (8192).to_bytes(8, "little"), disk.zlib.crc32(b"\xab" * SIZE).to_bytes(8, "little")
    assert stored == b"specjax kv\0\0\1\0\0\0" + key.digest + size + checksum + b"\xab" * SIZE


def test_the_end_of_the_longest_unused_prompt_is_evicted_first_and_no_other_file(folder):
    a, b, c = chain("a", 3), chain("b", 2), chain("c", 9)
    store(folder, a, used=1)
    others = [folder.path / "notes.kv", folder.path.parent / a[0].name]
    for each in others:
        each.write_bytes(bytes(9 * ENTRY))
        os.utime(each, (0, 0))
    store(folder, b, used=2)
    folder.mark_used(a[:1], 3 * 10**9)
    store(folder, c[:3], used=4)
    assert [readable(folder, each) for each in (a, b, c)] == [1, 1, 3]
    store(folder, c[3:], used=4)
    assert [readable(folder, each) for each in (a, b, c)] == [0, 0, 5]
    assert all(each.exists() for each in others)


def test_only_the_owner_can_list_or_read_the_entries(folder):
    folder.path.mkdir(0o755, parents=True)
    store(folder, chain("a", 1))
    assert [stat.S_IMODE(each.stat().st_mode) for each in (folder.path, *folder.path.iterdir())] == [
        0o700,
        0o600,
    ]


def test_another_users_folder_is_neither_read_nor_written(folder, monkeypatch, capsys):
    store(folder, keys := chain("a", 1))
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    store(folder, chain("b", 2))
    assert (readable(folder, keys), len(list(folder.path.iterdir()))) == (0, 1)
    assert capsys.readouterr().err.count("another user") == 1


def test_a_failed_write_leaves_nothing_and_is_tried_again_later(folder, monkeypatch, capsys):
    def fail(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(disk.Path, "replace", fail)
    store(folder, chain("a", 2))
    assert (list(folder.path.iterdir()), folder.takes_writes) == ([], False)
    assert "No space left" in capsys.readouterr().err
    monkeypatch.setattr(disk, "RETRY_SECONDS", -1)
    assert folder.takes_writes


WRITER = """
import sys, pathlib
from tests.engine.test_block_folder import *
folder = BlockFolder(pathlib.Path(sys.argv[1]), 5 * ENTRY)
for used in range(100):
    for key in (keys := chain("abc"[used % 3], 3)):
        folder.write(key, [content(key)], used * 10**9)
    readable(folder, keys[:1])
for key in chain(sys.argv[2], 2):
    folder.write(key, [content(key)], 10**12)
"""


@pytest.mark.thorough
def test_two_processes_share_a_folder_and_finish_writing_before_they_exit(folder):
    writers = [
        subprocess.Popen([sys.executable, "-c", WRITER, folder.path.parent, own], stderr=subprocess.PIPE)
        for own in "xy"
    ]
    assert [(each.communicate()[1], each.returncode) for each in writers] == [(b"", 0)] * 2
    assert [readable(folder, chain(own, 2)) for own in "xy"] == [2, 2]
    assert len(list(folder.path.iterdir())) <= 5
