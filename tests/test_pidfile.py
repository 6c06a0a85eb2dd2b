import os
import stat
import subprocess
import sys

import pytest

from exo_rs import Pidfile, PidfileError

HOLDER = """
import sys, exo_rs
pidfile = exo_rs.Pidfile(sys.argv[1], 0o600)
pidfile.write()
print("locked", flush=True)
sys.stdin.read()
"""


def test_locking_makes_the_folders_and_writes_nothing_until_asked(tmp_path):
    path = tmp_path / "new" / "folder" / "exo.pid"
    pidfile = Pidfile(path, 0o600)
    assert (path.read_text(), stat.S_IMODE(path.stat().st_mode)) == ("", 0o600)
    path.write_text("a longer text than any process id")
    pidfile.write()
    pidfile.write()
    assert path.read_text() == str(os.getpid())
    assert os.path.samestat(os.fstat(pidfile.as_raw_fd()), path.stat())


def test_closing_and_collecting_remove_the_file(tmp_path):
    path = tmp_path / "exo.pid"
    pidfile = Pidfile(str(path), 0o644)
    pidfile.close()
    assert not path.exists()
    successor = Pidfile(path, 0o644)
    pidfile.close()
    assert path.exists()
    del successor
    assert not path.exists()
    for call in (pidfile.write, pidfile.as_raw_fd):
        with pytest.raises(PidfileError, match="closed"):
            call()


def test_the_holder_is_named_and_its_death_frees_the_lock(tmp_path):
    path = tmp_path / "exo.pid"
    command = [sys.executable, "-c", HOLDER, path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"locked\n"
        with pytest.raises(PidfileError, match=f"pid {holder.pid}$"):
            Pidfile(path, 0o600)
        assert path.read_text() == str(holder.pid)
        holder.kill()
    Pidfile(path, 0o600).close()
    assert not path.exists()


def test_errors_give_the_reason(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(PidfileError, match="cannot use the pid file") as caught:
        Pidfile(tmp_path / "file" / "exo.pid", 0o600)
    assert repr(caught.value) == f'PidfileError("{caught.value}")'
    assert str(PidfileError("reason")) == "reason"
