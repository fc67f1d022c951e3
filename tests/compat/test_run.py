import json
import os
import subprocess
import sys

import pytest

from mmops.cli import main

REPORTS = """
import builtins, json, sys
report = {"argv": sys.argv, "name": __name__, "loaded": sorted({"torch", "mmops", "mmcv"} & set(sys.modules))}
report["customised"] = getattr(builtins, "customised", False)
import sibling
if "--ops" in sys.argv:
    from mmcv.cnn import build_conv_layer
    report["layer"] = type(build_conv_layer({"type": "DCN"}, 4, 4, 3)).__module__
print(json.dumps(report))
sys.exit(7)
"""


@pytest.fixture
def run(tmp_path):
    for folder in ("my project", "site"):
        (tmp_path / folder).mkdir()
    (tmp_path / "my project" / "train.py").write_text(REPORTS)
    (tmp_path / "my project" / "sibling.py").touch()
    (tmp_path / "site" / "sitecustomize.py").write_text("import builtins; builtins.customised = True")
    path = os.pathsep.join(filter(None, [str(tmp_path / "site"), os.environ.get("PYTHONPATH")]))

    def run(*arguments, cwd=tmp_path):
        command = [sys.executable, "-m", "mmops", "run", *arguments]
        environment = {**os.environ, "PYTHONPATH": path}
        done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
        assert done.returncode == 7, done.stderr
        return json.loads(done.stdout)

    return run


def test_a_script_runs_as_under_python_but_with_the_ops(run):
    arguments = [os.path.join("my project", "train.py"), "--ops", "-m", "-h", "--", "--version", "a b"]
    expected = {"argv": arguments, "name": "__main__", "loaded": [], "customised": True}
    assert run(*arguments) == {**expected, "layer": "mmops.ops.deform_conv"}


def test_a_module(run, tmp_path):
    report = run("-m", "train", "--help", cwd=tmp_path / "my project")
    assert (report["argv"][1:], report["name"]) == (["--help"], "__main__")


def test_a_command(run):
    assert run("--", sys.executable, "my project/train.py", "--ops")["layer"] == "mmops.ops.deform_conv"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a script"),
        (["-m"], "name a script"),
        (["missing.py"], "missing.py is neither a file nor a command"),
        (["tools.train"], "for a module, use -m"),
        (["dist_train.sh"], "use `mmops run bash dist_train.sh`"),
    ],
)
def test_a_wrong_command_line_is_explained(arguments, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "dist_train.sh").touch()
    with pytest.raises(SystemExit, match="2"):
        main(["run", *arguments])
    assert message in capsys.readouterr().err
