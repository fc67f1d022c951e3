"""What goes wrong around the command, and not in it, is reported without a traceback."""

import argparse
import os
import signal
import subprocess
import sys

import pytest

from mmops.cli import info, main, subcommands

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX pipes and exec")


def numeric_options():
    for name, command in subcommands().items():
        parser = argparse.ArgumentParser()
        command.add_arguments(parser)
        for action in parser._actions:
            try:
                if action.type and action.type("1") == 1:
                    yield name, action.option_strings[-1]
            except (ValueError, argparse.ArgumentTypeError):
                continue


ABSURD = ["-1", "1000000", "9" * 30, "9" * 5000, "1e400", "nan", "-inf", "", "two"]


@pytest.mark.parametrize("text", ABSURD, ids=lambda text: text[:8])
def test_every_numeric_option_refuses_an_absurd_number(text, capsys):
    options = list(numeric_options())
    assert {("bench", "--threads"), ("bench", "--seconds")} <= set(options)
    for command, option in options:
        with pytest.raises(SystemExit, match="2"):
            main([command, f"{option}={text}"])
        assert f"{option}: must be" in capsys.readouterr().err


@pytest.fixture
def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe:
        yield pipe


@posix_only
@pytest.mark.parametrize(
    "arguments",
    [["--help"], ["info"], ["bench", "nms/1000", "--seconds=0", "--json"]],
    ids=" ".join,
)
def test_a_closed_pipe_ends_a_command_quietly(arguments, closed_pipe, capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdout", closed_pipe)
    try:
        status = main(arguments)
    except SystemExit as exit:  # Rich's own answer to it.
        status = exit.code
    closed_pipe.flush()
    assert (status, capsys.readouterr().err.strip()) == (1, "")


@posix_only
def test_the_interpreter_exits_quietly_after_a_closed_pipe(closed_pipe):
    command = [sys.executable, "-m", "mmops", "--version"]
    environment = {**os.environ, "PYTHONUNBUFFERED": ""}
    done = subprocess.run(command, stdout=closed_pipe, stderr=subprocess.PIPE, env=environment, text=True)
    assert (done.returncode, done.stderr) == (1, "")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_is_named(capsys, monkeypatch):
    with open("/dev/full", "w") as full:
        monkeypatch.setattr(sys, "stdout", full)
        assert main(["--version"]) == 1
    assert "No space left on device" in capsys.readouterr().err


def test_an_interrupt_gives_the_shells_status(monkeypatch, capsys):
    monkeypatch.setattr(info, "run", lambda options: signal.default_int_handler(signal.SIGINT, None))
    assert (main(["info"]), capsys.readouterr().err) == (130, "")


@posix_only
@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"echo hello\n", "no #! line"),
        (b"", "no #! line"),
        (b"\x7fELF\x00\x00", "no program for this machine"),
        (b"#!/absent/python\n", "interpreter on its #! line is missing"),
        (b"#!/bin/sh\r\necho hello\r\n", "carriage return"),
        (b"#!/\n", "Permission denied"),
    ],
)
def test_a_script_that_cannot_start_is_explained(contents, cause, tmp_path, capsys):
    script = tmp_path / "train.sh"
    script.write_bytes(contents)
    script.chmod(0o755)
    handler = signal.getsignal(signal.SIGPIPE)
    with pytest.raises(SystemExit, match="2"):
        main(["run", str(script)])
    message = capsys.readouterr().err
    assert f"can't start {script}" in message and cause in message
    assert signal.getsignal(signal.SIGPIPE) == handler
