"""The examples in the manual run, and its links resolve."""

import re
import shlex
import tomllib

import pytest
import typer

from hil_controller import load_bench
from hil_controller.cli import app
from hil_controller.config.bench import Bench
from support.benches import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def list_code_blocks(language):
    return [
        pytest.param(code, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, code in enumerate(
            re.findall(rf"^ *```{language}\n(.*?)^ *```", page.read_text(), re.M | re.S)
        )
    ]


@pytest.mark.parametrize("text", list_code_blocks("toml"))
def test_bench_example_loads(tmp_path, text):
    """An example with only some tables is applied to the motor preset."""
    for name in re.findall(r'"(\w+\.(?:py|csv|json|fmu|xml))[":]', text):
        (tmp_path / name).touch()
    is_complete = {"plant", "states"} & tomllib.loads(text).keys()
    (tmp_path / "bench.toml").write_text(text if is_complete else f'{text}\n[plant]\nkind = "motor"')
    assert isinstance(load_bench(tmp_path / "bench.toml"), Bench)


@pytest.mark.parametrize("code", list_code_blocks("python"))
def test_python_example_runs(tmp_path, monkeypatch, code):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(code, names)
    assert len(names) > 1


@pytest.mark.parametrize("script", list_code_blocks("sh"))
def test_command_example_parses(script):
    root = typer.main.get_command(app)
    for line in script.replace("\\\n", " ").splitlines():
        program, *words = shlex.split(re.split(r" [&>]", line)[0], comments=True) or [""]
        if program == "hil":
            command = root
            while hasattr(command, "commands"):
                command = command.commands[words.pop(0)]
            assert command.make_context("hil", words).params
        elif program.startswith("scripts/"):
            assert (ROOT / program).is_file()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]
