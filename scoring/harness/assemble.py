"""Joins the prelude and the completion, which may be a function's body or a whole function."""

import ast
import re
import textwrap
import types
from typing import Any, Callable, List

_FUTURE = r"(?m)^from __future__ import [\w, ]+\r?$"


def _statements(source: str) -> List[ast.stmt]:
    """Parses a block at any indentation, leaving the text of its strings as it is."""
    try:
        return ast.parse(source).body
    except IndentationError:
        nested: Any = ast.parse("if 1:\n" + source).body
        return list(nested[0].body + nested[1:])


def _head(prelude: str) -> ast.Module:
    try:
        return ast.parse(prelude)
    except SyntaxError:  # it ends with a signature
        return ast.parse(prelude + "\n" + " " * 32 + "pass")


def _as_whole(prelude: str, completion: str) -> ast.Module:
    tree = _head("\n".join(re.findall(_FUTURE, completion) + [prelude]))
    tree.body += _statements(re.sub(_FUTURE, "", completion))
    return tree


def _as_body(prelude: str, completion: str) -> ast.Module:
    tree = _head(prelude)
    last: Any = tree.body[-1] if tree.body else None
    while isinstance(last, ast.ClassDef):
        last = last.body[-1]
    if isinstance(last, (ast.FunctionDef, ast.AsyncFunctionDef)):
        last.body += _statements(completion)
        return tree
    raise SyntaxError("the prelude does not end with a function")


def _as_stripped_body(prelude: str, completion: str) -> ast.Module:
    """Only the first line has lost its indentation."""
    return _as_body(prelude, textwrap.dedent("    " + completion.lstrip()))


def assemble(prelude: str, completion: str) -> types.CodeType:
    """Compiles the two as they stand if it can, so that what works in OpenAI's harness is left alone."""
    code: types.CodeType
    try:
        code = compile(prelude + completion + "\n", "<completion>", "exec", dont_inherit=True)
        return code
    except SyntaxError as error:
        failure = error
    readings: List[Callable[[str, str], ast.Module]] = [_as_whole, _as_body, _as_stripped_body]
    for read in readings:
        try:
            code = compile(read(prelude, completion + "\n"), "<completion>", "exec", dont_inherit=True)
            return code
        except SyntaxError:
            pass
    raise failure
