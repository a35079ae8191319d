"""One text for the parameters that all statistics have, put into the docstring of each."""

import textwrap
from collections.abc import Callable
from typing import TypeVar

Documented = TypeVar("Documented", bound=Callable[..., object])


def shared_docstring(
    parameters: str, setup: str
) -> Callable[..., Callable[[Documented], Documented]]:
    """Decorators that follow a method's summary with `parameters`, and an example after `setup`.

    Each takes the lines of its example and, as `also`, a line for a parameter of its own.
    """

    def section(title: str, shared: str, *own: str) -> str:
        lines = "\n".join([textwrap.dedent(shared).strip(), *own]).strip()
        return f"{title}:\n{textwrap.indent(lines, '    ')}"

    def documented(*example: str, also: str = "") -> Callable[[Documented], Documented]:
        def decorate(method: Documented) -> Documented:
            sections = section("Args", parameters, also), section("Examples", setup, *example)
            method.__doc__ = "\n\n".join([method.__doc__ or "", *sections])
            return method

        return decorate

    return documented
