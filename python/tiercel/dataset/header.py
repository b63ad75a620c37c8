"""The header of a table or a sheet: the first row that names the fields of a record."""

from itertools import zip_longest

from tiercel.dataset.columns import Columns

MOST_TITLE_ROWS = 50
HOW_FAR_IT_IS_SOUGHT = f" At most {MOST_TITLE_ROWS} rows may stand above the header."
BLANK = " \t\ufeff\x1a"


class Header:
    def __init__(self, names: list[str], columns: Columns) -> None:
        self.names = names
        self.width = max(number for number, name in enumerate(names, 1) if name.strip())
        self.wanted = columns.wanted(names, with_media=False)

    def fields(self, cells: list[str]) -> dict[str, str] | None:
        """None for a repeat of the header, and for a row that is blank wherever it is read."""
        row: dict[str, str] = {}
        for name, cell in zip_longest(self.names, cells, fillvalue=""):
            row[name] = row.get(name) or cell
        if cells == self.names or not any(row[name].strip(BLANK) for name in self.wanted):
            return None
        return row
