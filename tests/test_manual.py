"""Runs the manual's commands and snippets as they are written. A video replaces each camera."""

import importlib
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import cv2
import numpy as np
import pytest
import typer

from scripts.update_reference import render_reference
from tclds_rt.cli import make_app
from tests.polling import wait_until

ROOT = Path(__file__).parents[1]
PAGES = {
    "README.md": ROOT / "README.md",
    "CHANGELOG.md": ROOT / "CHANGELOG.md",
    **{path.relative_to(ROOT / "docs").as_posix(): path for path in sorted(ROOT.glob("docs/**/*.md"))},
}
# These need a GPU, a healthy machine, hours of training or another network, or would rewrite the package.
ONLY_PARSED = re.compile(r"tclds-rt (build|doctor)|--backend tensorrt|--host|python -m (training|export\.templates)")


def read_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def list_commands(page):
    """Return our commands and curl's. tests/runtime/ros covers the node, and scripts/check-install covers pip."""
    lines = (line for block in read_code_blocks(page, "sh") for line in block.splitlines())
    return [line for line in lines if re.match(r"tclds-rt|curl|python -m (training|export|calib)", line)]


@pytest.fixture
def workspace(tmp_path, load_sample_image, default_bundle, monkeypatch):
    """Make a directory with the files that the manual names the working directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TCLDS_GALLERY", "gallery")
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.delenv("TCLDS_TOKEN", raising=False)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    files = {"img1": "chelsea", "x": "chelsea", "mug1": "coffee", "mug2": "coffee", "unknown": "rocket"}
    for view, (name, source) in enumerate(files.items()):
        load_sample_image(source, view).save(f"{name}.jpg")
    for name in ("chelsea", "coffee"):
        Path("photos", name).mkdir(parents=True)
        for view in range(4):
            load_sample_image(name, view).save(f"photos/{name}/{view}.jpg")
    for name, source in (("clip.mp4", "coffee"), ("background.mp4", "brick")):
        video = cv2.VideoWriter(name, cv2.VideoWriter_fourcc(*"mp4v"), 10, (600, 400))
        video.write(np.asarray(load_sample_image(source, 2).resize((600, 400)))[..., ::-1].copy())
        video.release()
    Path("run").mkdir()
    shutil.copy(ROOT / "checkpoints/conv4-miniimagenet.ckpt", "run/best.ckpt")


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if list_commands(page)])
def test_command_options_exist(page):
    for line in list_commands(page):
        program, *words = shlex.split(line, comments=True)
        if program == "curl" or "export.templates" in words:
            continue
        if program == "python":
            is_package = (ROOT / words[1].replace(".", "/")).is_dir()
            module = importlib.import_module(f"{words[1]}.__main__" if is_package else words[1])
            command = typer.main.get_command(module.app)
            words = words[2:]
        else:
            command = typer.main.get_command(make_app()).commands[words[0]]
            words = words[1:]
        valid_options = {
            option for parameter in command.params for option in (*parameter.opts, *parameter.secondary_opts)
        }
        assert {word for word in words if word.startswith("--")} <= valid_options, line


@pytest.mark.parametrize("page", ["README.md", "cameras.md", "export.md", "finding.md", "jetson.md", "web.md"])
def test_commands_run(page, workspace):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    variables = [
        line for block in read_code_blocks(page, "sh") for line in block.splitlines() if re.match(r"\w+=", line)
    ]
    with ExitStack() as stack:
        for line in (line for line in list_commands(page) if not ONLY_PARSED.search(line)):
            video = "background.mp4" if "--background" in line else "clip.mp4"
            line = re.sub(r"--camera \S+", f"--camera {video}", line).replace(":8000", f":{port}")
            if line.startswith("tclds-rt serve"):
                server = stack.enter_context(subprocess.Popen([*shlex.split(line, comments=True), f"--port={port}"]))
                stack.callback(server.terminate)
                wait_until(lambda: subprocess.run(["curl", "-sfo", os.devnull, f"127.0.0.1:{port}"]).returncode == 0)
                continue
            script = "\n".join([*variables, line.replace("curl", "curl --fail")]) if line.startswith("curl") else line
            process = subprocess.run(script, shell=True, capture_output=True, text=True)
            assert process.returncode == 0, f"{line}\n{process.stderr}"


def test_snippets_run(workspace, load_sample_image, capsys):
    subprocess.run(["tclds-rt", "enroll", "--class", "mug", "mug1.jpg"], check=True)
    variables = {
        "pil_image": load_sample_image("coffee", 7),
        "bgr_frame": np.asarray(load_sample_image("coffee", 8))[..., ::-1],
    }
    for snippet in (snippet for page in PAGES for snippet in read_code_blocks(page, "python")):
        exec(snippet, dict(variables))
        assert "mug" in capsys.readouterr().out


def test_every_command_and_option_is_in_the_manual():
    manual = "".join(page.read_text(encoding="utf-8") for page in PAGES.values())
    for name, command in typer.main.get_command(make_app()).commands.items():
        assert f"`{name}" in PAGES["cli.md"].read_text(encoding="utf-8")
        options = [option for parameter in command.params for option in parameter.opts if option[0] == "-"]
        assert [option for option in options if option not in manual] == []


def test_reference_matches_docstrings():
    assert PAGES["reference.md"].read_text(encoding="utf-8") == render_reference(), "run scripts/update_reference.py"


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page].read_text(encoding="utf-8")):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
