"""Plain text as Markdown that GitHub and Python-Markdown render alike."""

import html
import re
from collections.abc import Iterable, Sequence

HEADER = (
    "<!-- `make docs` generates this page. To change it, edit the help text or docstring in the source. -->"
)
CODE = re.compile(r"(`[^`]+`)")
FLAG = re.compile(r"(?<![\w-])--[a-z][\w-]*(?:\.[\w*]+)*")


def prose(text: str) -> str:
    """Text on one line. Only its backticks are markup, and a bare flag gets them too."""
    parts = CODE.split(" ".join(text.split()))
    marked = "".join(part if CODE.fullmatch(part) else FLAG.sub(r"`\g<0>`", part) for part in parts)
    return "".join(map(_escaped, CODE.split(marked)))


def _escaped(part: str) -> str:
    if not CODE.fullmatch(part):
        return re.sub(r"[|*]", r"\\\g<0>", part).replace("<", "&lt;")
    if "|" not in part:
        return part
    # In a table's code, GitHub needs a backslash before a bar, and Python-Markdown would show it.
    return f"<code>{html.escape(part[1:-1]).replace('|', '&#124;').replace('*', '&#42;')}</code>"


def paragraphs(text: str) -> list[str]:
    return [prose(part) for part in text.split("\n\n") if part.strip()]


def sentence(text: str) -> str:
    """From argparse's style, which has no capital and no full stop."""
    return f"{text[0].upper()}{text[1:].removesuffix('.')}." if text else ""


def listed(names: Iterable[str], last: str = "and") -> str:
    """As in "`a`, `b` and `c`"."""
    *others, final = (f"`{name}`" for name in names)
    return f"{', '.join(others)} {last} {final}" if others else final


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Of cells that are Markdown already. With no rows, it is empty."""
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([f"| {' | '.join(header)} |", "|---" * len(header) + "|", *lines]) if lines else ""


def block(text: str) -> str:
    return f"```text\n{text}\n```"


def page(title: str, parts: Iterable[str]) -> str:
    return "\n\n".join([HEADER, f"# {title}", *filter(None, parts)]) + "\n"
