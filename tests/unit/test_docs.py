import re
import runpy
import shlex
from importlib.metadata import version

from typer.main import get_command

from commands import ROOT, rankwise_in_process
from rankwise.cli.main import app

README = (ROOT / "README.md").read_text()
PAGES = [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]


def test_every_command_in_the_manual_parses():
    text = "".join(page.read_text() for page in PAGES).replace("\\\n", " ")
    code = "".join(re.findall(r"```(?:sh|console)\n(.*?)```", text, re.DOTALL))
    commands = re.findall(r"^(?:\$ |\S+/)?rankwise ([^:].*)", code, re.MULTILINE)
    assert len(commands) > 15
    for words in map(shlex.split, commands):
        assert all((ROOT / word).exists() for word in words if word.startswith(("examples/", "tests/"))), words
        command = get_command(app)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        command.make_context("rankwise", words)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_its_heading():
    for page in PAGES:
        prose = re.sub(r"`[^`\n]+`", "", page.read_text())
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            assert not anchor or anchor in anchors(target), (page.name, file, anchor)


def test_version():
    assert rankwise_in_process("--version").stdout == f"rankwise {version('rankwise')}, torch {version('torch')}\n"


def test_the_page_of_torchs_bugs_is_current(capsys):
    runpy.run_path(str(ROOT / "tools" / "bugs_page.py"), run_name="__main__")
    page = capsys.readouterr().out
    assert page == (ROOT / "docs" / "torch-bugs.md").read_text()
    assert re.search(r"\d+ bugs, \d+ of them silent", page)[0] in " ".join(README.split())
