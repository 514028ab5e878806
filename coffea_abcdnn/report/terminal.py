"""The tables and the verdict that end a run."""

from rich import box
from rich.console import Group
from rich.table import Column
from rich.table import Table as RichTable
from rich.text import Text

from coffea_abcdnn.report.tables import Table, budget_tables, closure_tables, yield_table
from coffea_abcdnn.validation import Assessment

__all__ = ["closing"]

_COLOURS = {True: "green", False: "red", None: "yellow"}
_MOST_FEATURES = 5  # columns of the budget that fit a terminal


def closing(result: Assessment) -> Group:
    validation = result.validation
    tables = [yield_table(result), *budget_tables(result), *closure_tables(result, brief=True)]
    verdict = Text.assemble(
        (f"Validation: {validation.verdict}. ", f"bold {_COLOURS[result.passed]}"), validation.explanation
    )
    return Group(*map(_rich, tables), *map(Text, result.remarks), verdict)


def _rich(table: Table) -> RichTable:
    """Cells are Text, so that brackets in a user's names are not read as markup."""
    header, rows = table.header, table.rows
    if len(header) > _MOST_FEATURES + 2:
        header, *rows = zip(header, *rows, strict=True)
    columns = (Column(Text(name), justify="right" if i else "left") for i, name in enumerate(header))
    result = RichTable(*columns, title=Text(table.title, "bold"), title_justify="left", box=box.SIMPLE_HEAD)
    for index, row in enumerate(rows):
        result.add_row(*map(Text, row), style="red" if index in table.alarming else None)
    return result
