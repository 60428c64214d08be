"""Users' text stays text, wherever we write it."""

import re

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}"}
_LATEX |= {character: f"\\{character}" for character in "&%$#_{}"}


def one_line(text: str) -> str:
    """Without control characters, which would end a row or steer a terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text)


def markdown(text: str) -> str:
    # An underscore inside a word, as in resnet50.tv_in1k, is no emphasis.
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", one_line(text))


def latex(text: str) -> str:
    return "".join(_LATEX.get(character, character) for character in one_line(text))


def spreadsheet(text: str) -> str:
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r")) else text


def sql(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def file_name(text: str) -> str:
    return re.sub(r"[^\w-]+", "_", text).strip("_")[:60]
