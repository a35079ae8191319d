"""The examples in the README and the manual.

A page's `python` and `console` blocks run in order, in one folder and one namespace. A comment
`<!-- needs: NAME -->` before a block names a module, or `s3` for a server with a bucket `bucket`.
"""

import re
import shlex
from pathlib import Path
from typing import NamedTuple

from support.commands import shardwise

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

_BLOCK = re.compile(r"^(?:<!-- needs: ([^>]*?) -->\s*)?```(python|console)\n(.*?)^```", re.M | re.S)


class Example(NamedTuple):
    page: Path
    line: int
    needs: set
    language: str
    code: str


def examples(page):
    text = page.read_text()
    return [
        Example(
            page, text.count("\n", 0, m.start(3)), set(re.findall(r"\w+", m[1] or "")), m[2], m[3]
        )
        for m in _BLOCK.finditer(text)
    ]


def run_example(example, namespace):
    if example.language == "python":
        exec(compile("\n" * example.line + example.code, example.page, "exec"), namespace)
        return
    for line in re.findall(r"^\$ (.*)", example.code.replace("\\\n", " "), re.M):
        program, *arguments = shlex.split(line, comments=True)
        assert program == "shardwise", line
        outcome = shardwise(*arguments)
        assert outcome.code == 0, f"{line}\n{outcome.err}"
