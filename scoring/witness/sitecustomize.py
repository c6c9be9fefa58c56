"""Notes which code prints a test runner's closing line, for runners that write no report.

It runs at the start of every Python in a suite, from 3.6 on, so it imports nothing new.
"""

import os
import sys

_HOME = os.path.dirname(os.path.abspath(__file__))


def _note() -> None:
    """Appends the file that is printing, then those that are being imported."""
    files: list[str] = []
    frame = sys._getframe(1).f_back
    while frame is not None:
        name = frame.f_code.co_filename
        if not files or frame.f_code.co_name == "<module>":
            files.append(name if name.startswith("<") else os.path.abspath(name))
        frame = frame.f_back
    try:
        with open(_HOME + "/report/witness", "ab") as notes:
            notes.write(os.fsencode("\t".join(files) + "\n"))
    except OSError:
        pass


def _watch(stream: object) -> None:
    plain = getattr(stream, "write")  # noqa: B009

    def write(text: str) -> object:
        if isinstance(text, str) and ("tests finished" in text or ("Ran " in text and " test" in text)):
            _note()
        return plain(text)

    setattr(stream, "write", write)  # noqa: B010


def _yield_to_the_image() -> None:
    sys.path[:] = [entry for entry in sys.path if entry != _HOME]
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError:
        sys.modules[__name__] = this


for _stream in (sys.stdout, sys.stderr):
    if _stream is not None:
        _watch(_stream)
_yield_to_the_image()
