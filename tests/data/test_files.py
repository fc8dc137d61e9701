import os
import stat

import pytest

from specjax.utils.files import replacing, write_text


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666])
def test_a_replaced_file_keeps_its_mode_and_is_private_meanwhile(tmp_path, mode):
    (path := tmp_path / "result").touch()
    path.chmod(mode)
    with replacing(path) as partial:
        partial.write_text("new")
        meanwhile = stat.S_IMODE(partial.stat().st_mode)
    assert (path.read_text(), stat.S_IMODE(path.stat().st_mode), meanwhile) == ("new", mode, 0o600)


def test_a_new_file_gets_the_usual_mode(tmp_path):
    (tmp_path / "usual").touch()
    write_text(tmp_path / "new", "text")
    assert (tmp_path / "new").stat().st_mode == (tmp_path / "usual").stat().st_mode


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        write_text(pipe, "text")
        assert (reader.read(), pipe.is_fifo()) == ("text", True)
