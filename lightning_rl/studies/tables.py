"""A comparison's tables as plain text, and their display in a terminal."""

from dataclasses import dataclass

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from lightning_rl.studies.comparison import Comparison, Improvement, Section
from lightning_rl.studies.statistics import number

#: Pairs grow with the square of the groups; the report has them all.
TERMINAL_PAIRS = 10
PIPED_WIDTH = 160


@dataclass
class Table:
    """The first `names` columns hold text, and the others numbers."""

    title: str
    columns: list[str]
    rows: list[list[str]]
    names: int = 1


def printable(text: str) -> str:
    """Without control characters, which a terminal obeys and XML forbids."""
    return "".join(character if character.isprintable() else " " for character in text)


def score_table(section: Section) -> Table:
    table = Table(f"{section.title}: final {section.measure}", ["Group", "Runs", "IQM [95% interval]"], [])
    has_goal = any(row.solved is not None for row in section.rows)
    if has_goal:
        table.columns += ["Solved", "Steps to solved", "Seconds to solved"]
    for row in section.rows:
        cells = [row.label, str(len(row.scores)), str(row.iqm)]
        if has_goal:
            cells += [
                "-" if row.solved is None else f"{row.solved}/{len(row.scores)}",
                "-" if row.steps_to_solved is None else f"{row.steps_to_solved:,.0f}",
                "-" if row.seconds_to_solved is None else number(row.seconds_to_solved),
            ]
        table.rows.append(cells)
    return table


def improvement_table(improvements: list[Improvement]) -> Table:
    verdicts = {True: "yes", False: "no", None: "too few runs"}
    rows = [[pair.better, pair.worse, str(pair.probability), verdicts[pair.clear]] for pair in improvements]
    return Table("Probability of improvement", ["X", "Y", "P(X > Y) [95% interval]", "X is better"], rows, 2)


def print_table(table: Table) -> None:
    # As `Text`, since rich would read the brackets of a label as markup.
    shown = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, column in enumerate(table.columns):
        shown.add_column(Text(column), justify="left" if index < table.names else "right", overflow="fold")
    for row in table.rows:
        shown.add_row(*(Text(printable(cell)) for cell in row))
    console = Console()
    if not console.is_terminal:
        console.width = PIPED_WIDTH
    console.print("", Text(printable(table.title), style="bold"), shown, "", sep="\n")


def print_comparison(comparison: Comparison) -> None:
    for section in comparison.sections:
        print_table(score_table(section))
    if pairs := comparison.improvements:
        table = improvement_table(pairs[:TERMINAL_PAIRS])
        if len(pairs) > TERMINAL_PAIRS:
            table.title += f" ({TERMINAL_PAIRS} of {len(pairs)} pairs; the report has all)"
        print_table(table)
