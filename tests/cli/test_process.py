"""What only a real process can show."""

import os
import pathlib
import signal
import subprocess
import sys

import pytest

import relax_cse
from relax_cse.cli.errors import InputError
from relax_cse.support.files import replacing, write_text
from tests.cli.conftest import TWINS

ENV = os.environ | {"PYTHONPATH": str(pathlib.Path(relax_cse.__file__).parents[1])}


SCRIPT = ["-c", "from relax_cse_launch.main import main; raise SystemExit(main())"]


def command(*arguments, flags=("-m", "relax_cse")):
    line = [sys.executable, *flags, *arguments]
    return subprocess.run(line, capture_output=True, text=True, env=ENV, check=False)


@pytest.mark.parametrize("arguments", [["--help"], ["--version"], ["build", "-h"], ["nonsense"]])
def test_help_and_usage_errors_do_not_load_tvm(arguments):
    done = command(*arguments, flags=["-X", "importtime", *SCRIPT])
    assert done.returncode == (2 if arguments == ["nonsense"] else 0)
    assert "relax-cse" in done.stdout + done.stderr
    assert "relax_cse_launch.parser" in done.stderr and "tvm" not in done.stderr


def test_a_crash_is_one_message(run):
    pathlib.Path("crash.py").write_text(
        "import relax_cse, ctypes\nrelax_cse.declare\nctypes.string_at(1)"
    )
    done = command("optimize", "crash.py")
    assert (done.returncode, done.stdout) == (2, "")
    assert (
        done.stderr == "relax-cse: error: TVM crashed (Segmentation fault) while reading crash.py\n"
    )


def test_ctrl_c_while_writing_over_the_input_leaves_it_whole(run):
    # The script makes the command interrupt itself once the new file is on the disk.
    text = "import os, signal\nos.fsync = lambda _: (os.kill(os.getppid(), 2), signal.pause())\n"
    text += TWINS
    pathlib.Path("twins.py").write_text(text)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a runner may ignore it
    done = command("optimize", "twins.py", "-o", "twins.py")
    signal.signal(signal.SIGINT, previous)
    assert (done.returncode, done.stderr) == (130, "relax-cse: interrupted\n")
    assert os.listdir() == ["twins.py"]
    assert pathlib.Path("twins.py").read_text() == text


def test_a_failed_write_leaves_the_old_file_and_a_good_one_keeps_its_mode_and_links(run):
    os.chmod("twins.py", 0o640)
    os.symlink("twins.py", "link.py")
    with pytest.raises(InputError, match="No space"), replacing("link.py") as path:
        path.write_text("half")
        raise OSError(28, "No space left on device")
    assert pathlib.Path("twins.py").read_text() == TWINS
    write_text("link.py", "new")
    assert pathlib.Path("twins.py").read_text() == "new"
    assert os.path.islink("link.py") and os.stat("twins.py").st_mode & 0o777 == 0o640
    assert sorted(os.listdir()) == ["link.py", "twins.py"]


def test_a_closed_pipe_does_not_change_the_status(run):
    pathlib.Path("other.py").write_text(TWINS.replace("R.sin", "R.cos"))
    reader, writer = os.pipe()
    os.close(reader)
    line = [sys.executable, "-m", "relax_cse", "check", "twins.py", "other.py", "--json"]
    assert subprocess.run(line, stdout=writer, stderr=writer, env=ENV, check=False).returncode == 1
    os.close(writer)
