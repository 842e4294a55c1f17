"""The manual's pages, and the examples in them."""

import re

from harness import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def examples_in(page):
    """The lines of each sh block that is no whole script, and any text block right after it."""
    pattern = r"```sh\n(?!#!)(.*?)```\n(?:\n```text\n(.*?)```)?"
    for commands, shown in re.findall(pattern, page.read_text(), re.DOTALL):
        yield commands.replace("\\\n", " ").splitlines(), shown


def shows(excerpt, output):
    """Whether the excerpt is the output, where a line of three dots stands for any text."""
    parts = [" ".join(part.split()) for part in re.split(r"(?m)^\.\.\.$", excerpt)]
    return re.fullmatch(".*".join(map(re.escape, parts)), " ".join(output.split())) is not None
