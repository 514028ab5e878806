"""The tables and the verdict that end a run."""

from rich import box
from rich.console import Group, JustifyMethod
from rich.table import Column
from rich.table import Table as RichTable
from rich.text import Text

from coffea_abcdnn.plots.labels import region_text
from coffea_abcdnn.report.tables import Table, budget_tables, closure_tables, yield_table
from coffea_abcdnn.validation import Assessment

__all__ = ["closing", "rich_table"]

_COLOURS = {True: "green", False: "red", None: "yellow"}
_MOST_FEATURES = 5  # columns of the budget that fit a terminal


def closing(result: Assessment) -> Group:
    """Sum up a run for the terminal.

    Args:
        result: Its result.

    Returns:
        The yields, the uncertainties, the closure tests and the verdict, for rich to print.
    """
    validation = result.validation
    tables = [_narrow(yield_table(result)), *map(_narrow, budget_tables(result)), *closure_tables(result, brief=True)]
    verdict = Text.assemble(
        (f"Validation: {validation.verdict}. ", f"bold {_COLOURS[result.passed]}"), validation.explanation
    )
    return Group(*map(rich_table, tables), *(Text(region_text(result, each)) for each in result.remarks), verdict)


def rich_table(table: Table) -> RichTable:
    """Prepare a table for the terminal.

    Args:
        table: Its text.

    Returns:
        A table of `Text` cells, so that brackets in a user's names are not read as markup.
    """
    sides: list[JustifyMethod] = ["left" if rank < table.words else "right" for rank in range(len(table.header))]
    columns = (
        Column(Text(name), justify=side, overflow="fold") for name, side in zip(table.header, sides, strict=True)
    )
    result = RichTable(*columns, title=Text(table.title, "bold"), title_justify="left", box=box.SIMPLE_HEAD)
    for index, row in enumerate(table.rows):
        result.add_row(*map(Text, row), style="red" if index in table.alarming else None)
    return result


def _narrow(table: Table) -> Table:
    if len(table.header) <= _MOST_FEATURES + 2:
        return table
    header, *rows = zip(table.header, *table.rows, strict=True)
    return Table(table.title, header, rows)
