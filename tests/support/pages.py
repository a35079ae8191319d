"""The examples in the README and the manual.

A page's `python` and `console` blocks run in order, in one folder and one namespace. A comment
`<!-- needs: NAME -->` before a block names a module, or `s3` for a server with a bucket `bucket`.
The output that a page shows, after a command or in a `text` block after Python, must be printed.
"""

import io
import re
import shlex
from contextlib import redirect_stdout
from pathlib import Path
from typing import NamedTuple

from support.commands import shardwise

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

_BLOCK = re.compile(
    r"^(?:<!-- needs: ([^>]*?) -->\s*)?```(python|console)\n(.*?)^```(?:\s*```text\n(.*?)^```)?",
    re.M | re.S,
)
# Folders, and the sizes that depend on a codec's version or on the disk.
_VARYING = re.compile(r"(?<!\S)/\S+/|[\d.]+( [KMG]B| bytes|×)")


class Example(NamedTuple):
    page: Path
    line: int
    needs: set
    language: str
    code: str
    output: str


def examples(page):
    text = page.read_text()
    return [
        Example(page, text.count("\n", 0, m.start(3)), set((m[1] or "").split()), *m.groups("")[1:])
        for m in _BLOCK.finditer(text)
    ]


def run_example(example, namespace):
    if example.language == "python":
        with redirect_stdout(io.StringIO()) as printed:
            exec(compile("\n" * example.line + example.code, example.page, "exec"), namespace)
        assert_shown(example.output, printed.getvalue())
        return
    for step in re.split(r"^\$ ", example.code.replace("\\\n", " "), flags=re.M)[1:]:
        line, _, shown = step.partition("\n")
        program, *arguments = shlex.split(line, comments=True)
        assert program == "shardwise", line
        outcome = shardwise(*arguments)
        assert outcome.code == 0, f"{line}\n{outcome.err}"
        assert_shown(shown, outcome.out)


def assert_shown(shown, printed):
    def lines(text):
        return {" ".join(_VARYING.sub("", line).split()) for line in text.splitlines()}

    stale = lines(shown) - lines(printed) - {"", "..."}
    assert not stale, f"The page shows {stale}, but the output is:\n{printed}"
