"""The generated reference is up to date, and gives everything public a meaning and a default."""

import functools
import re
from dataclasses import dataclass

import pytest

from lightning_rl.config.registry import ALGORITHMS
from tools import generate, interface
from tools.reference import python
from tools.reference.docstrings import Undocumented
from tools.reference.markdown import prose
from tools.reference.rows import argument_rows, make_row


@functools.cache
def sections(page, level):
    """The text under each heading of this level, down to the next such heading."""
    text = (generate.REFERENCE / page).read_text(encoding="utf-8")
    _, *parts = re.split(rf"^{level} (.+)\n", text, flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def named_in_rows(text):
    """What the first column of its tables names."""
    cells = re.findall(r"^\| (`.+?) \|", text, re.MULTILINE)
    return {name for cell in cells for name in re.findall(r"`([^` ]+)", cell)}


@pytest.mark.parametrize("page", generate.PAGES)
def test_the_page_is_up_to_date(page):
    """Making a page also fails for any option, argument or attribute that has no meaning."""
    written = (generate.REFERENCE / page).read_text(encoding="utf-8")
    assert written == generate.PAGES[page](), "Run `make docs`."
    assert str(generate.ROOT) not in written and " at 0x" not in written


def test_every_promised_flag_has_a_row():
    models, missing = sections("model-options.md", "##"), []
    rows = {name: named_in_rows(text) for name, text in sections("commands.md", "##").items()}
    rows["fit"] = named_in_rows("".join(sections("options.md", "##").values()))
    rows |= {f"fit --model {x}": named_in_rows(models[x] + models["Common options"]) for x in ALGORITHMS}
    promised = re.findall(r"^(.+) (--\S+) \(default (.*)\)$", "\n".join(generate.promised()), re.MULTILINE)
    for where, flag, default in promised:
        # jsonargparse adds a flag for each whole section, and one that appends to each list.
        if default != "==SUPPRESS==" and flag.removesuffix("+") not in rows[where]:
            missing.append(f"{where} {flag}")
    assert len(promised) > 600 and not missing


def test_every_public_argument_and_attribute_has_a_row():
    entries = sections("python.md", "###")
    for name, thing in interface.public().items():
        entry = entries[f"The result of {name[:-3]}" if name.endswith("(…)") else name]
        calls = [thing] * (name not in interface.GIVEN) + [
            *filter(None, interface.members_of(name, thing).values())
        ]
        wanted = {part.name for call in calls for part in interface.parameters(call)}
        assert wanted | set(interface.attributes(name)) <= {x.lstrip("*") for x in named_in_rows(entry)}, name


@pytest.mark.parametrize(
    ("text", "default", "message"),
    [
        (None, 1, "needs a meaning"),
        ("default: 1", 1, "needs a meaning"),
        ("The size.", None, "is None by default"),
        ("the size; default: 2", 1, "gives its default as 2"),
    ],
)
def test_a_missing_or_wrong_text_is_refused(text, default, message):
    with pytest.raises(Undocumented, match=message):
        make_row("--size", text, default)


def test_an_argument_or_attribute_with_no_meaning_is_refused():
    @dataclass
    class Bare:
        """Has a summary and nothing else."""

        size: int = 1

    with pytest.raises(Undocumented, match="Bare, size needs a meaning"):
        argument_rows(Bare)
    with pytest.raises(Undocumented, match="needs `rank` and `size` under"):
        list(python._attributes("algorithm.clock.ranks", Bare))


def test_a_default_of_none_is_replaced_by_what_happens():
    text = "Steps between saves. Default: as --log.every."
    assert make_row("--every", text, None)[1:] == ("as `--log.every`", "Steps between saves.")
    assert make_row("every", text, None, python=True).default == "`None`: as `--log.every`"


def test_markup_in_a_text_cannot_break_a_table():
    assert prose("p(x | z) < a*b, `a*<b`, `a|b`") == r"p(x \| z) &lt; a\*b, `a*<b`, <code>a&#124;b</code>"
