"""A table, and its CSV, Markdown, LaTeX and terminal formats. Names that users chose stay text in each of them."""

import csv
import io
import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

FORMULA_PREFIXES = ("=", "+", "-", "@", "'")  # the apostrophe is escaped too, so that unescaping is exact
LATEX_ROWS_PER_FLOAT = 48  # a float cannot break across pages
LATEX_LETTERS = set("àáâäãåçèéêëìíîïñòóôöõøùúûüýßæÀÁÂÄÃÅÇÈÉÊËÌÍÎÏÑÒÓÔÖÕØÙÚÛÜÝÆ")  # in pdflatex's default fonts
LATEX_ESCAPES = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\texttt{\char18}",
    "[": "{[}",  # after \\, a bracket or a star would be an argument
    "*": "{*}",
}


@dataclass(frozen=True)
class Cell:
    """A number in a table. CSV files get `value`; the other formats get `text`, emphasized by `rank`."""

    text: str = ""
    value: float | None = None
    rank: int | None = None  # 1 is bold, 2 is underlined


@dataclass(frozen=True)
class Table:
    """Each row has one label for each of `label_headers`, and one cell for each (group, name) in `columns`."""

    caption: str
    label_headers: Sequence[str]
    columns: Sequence[tuple[str, str]]
    rows: Sequence[tuple[Sequence[str], Sequence[Cell]]]

    @property
    def headers(self) -> list[str]:
        """The headers in one row."""
        return [*self.label_headers, *(" ".join(column).strip() for column in self.columns)]


# ---- CSV


def escape_csv(value: Any) -> Any:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(FORMULA_PREFIXES) else value


def unescape_csv(text: str) -> str:
    """Invert `escape_csv`."""
    return text.removeprefix("'")


def format_csv_rows(rows: Iterable[Iterable[Any]]) -> str:
    """Return `rows` as CSV."""
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows(map(escape_csv, row) for row in rows)
    return buffer.getvalue()


def format_csv(table: Table) -> str:
    """Return the table with unrounded numbers."""
    rows = ([*labels, *(cell.value for cell in cells)] for labels, cells in table.rows)
    return format_csv_rows([table.headers, *rows])


# ---- Markdown


def escape_markdown(text: str) -> str:
    """Escape markup, HTML, mathematics and automatic links. An underscore within a word is not markup."""
    text = " ".join(text.split()).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    text = re.sub(r"[$~@]|:(?=[^\s\d])|(?<=www)\.", lambda match: f"&#{ord(match[0])};", text)
    return re.sub(r"[\\`*\[\]|]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)


def format_markdown(table: Table) -> str:
    """Return the caption and a pipe table."""
    emphasis = {None: "{}", 1: "**{}**", 2: "<u>{}</u>"}
    lines = [
        list(map(escape_markdown, table.headers)),
        ["---"] * len(table.label_headers) + ["--:"] * len(table.columns),
    ]
    for labels, cells in table.rows:
        lines.append([*map(escape_markdown, labels), *(emphasis[cell.rank].format(cell.text) for cell in cells)])
    return f"{escape_markdown(table.caption)}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


# ---- LaTeX


def escape_latex(text: str) -> str:
    """Escape special characters. One that pdflatex has no glyph for becomes its code point, such as (U+03B3)."""
    pieces = []
    for character in " ".join(text.split()):
        if character in LATEX_ESCAPES:
            pieces.append(LATEX_ESCAPES[character])
        elif " " <= character <= "~" or character in LATEX_LETTERS:
            pieces.append(character)
        else:
            pieces.append(f"(U+{ord(character):04X})")
    return re.sub(r"([-'])(?=\1)", r"\1{}", "".join(pieces))  # no ligatures


def format_latex(table: Table) -> str:
    """Return table floats for \\input. They need graphicx, which shrinks a wide table to the line width."""
    emphasis = {None: "{}", 1: r"\textbf{{{}}}", 2: r"\underline{{{}}}"}
    groups = [
        rf"\multicolumn{{{len(list(columns))}}}{{c}}{{{escape_latex(group)}}}"
        for group, columns in itertools.groupby(table.columns, lambda column: column[0])
    ]
    names = [*table.label_headers, *(name for _, name in table.columns)]
    header = [[""] * len(table.label_headers) + groups, list(map(escape_latex, names))]
    body = [
        [*map(escape_latex, labels), *(emphasis[cell.rank].format(escape_latex(cell.text)) for cell in cells)]
        for labels, cells in table.rows
    ]
    lines = []
    for index, rows in enumerate(itertools.batched(body, LATEX_ROWS_PER_FLOAT, strict=False)):
        lines += [
            r"\begin{table}[htbp]\centering\footnotesize",
            rf"\caption{{{'Continued.' if index else escape_latex(table.caption)}}}\smallskip",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{'l' * len(table.label_headers)}{'r' * len(table.columns)}}}",
        ]
        for section in header, rows:
            lines += [r"\hline", *(" & ".join(row) + r" \\" for row in section)]
        lines += [r"\hline", r"\end{tabular}}", r"\end{table}"]
    return "\n".join(lines) + "\n"


def format_latex_document(table_paths: Iterable[str]) -> str:
    """Return a document that inputs each table."""
    inputs = "".join(f"\\input{{{path}}}\\clearpage\n" for path in table_paths)
    preamble = "\\documentclass{article}\n\\usepackage{graphicx}\n\\usepackage[margin=15mm]{geometry}\n"
    return f"{preamble}\\begin{{document}}\n{inputs}\\end{{document}}\n"


# ---- Terminal


def format_text(table: Table) -> str:
    """Return aligned columns. A first label that repeats the one above it is blank."""
    lines = [table.headers]
    previous_label = None
    for (first_label, *labels), cells in table.rows:
        lines.append(["" if first_label == previous_label else first_label, *labels, *(cell.text for cell in cells)])
        previous_label = first_label
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths, strict=True)).rstrip() for line in lines)
