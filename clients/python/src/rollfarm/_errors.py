"""What a farm's refusals become."""

import errno
import os
from collections.abc import Mapping
from typing import Any

_FILE_ERRORS = {
    "file_not_found": errno.ENOENT,
    "is_a_directory": errno.EISDIR,
    "not_a_directory": errno.ENOTDIR,
    "permission_denied": errno.EACCES,
}


class FarmError(Exception):
    """A call failed. `status` is the HTTP status or 0, and `kind` is a name such as `sandbox_ended`, or empty."""

    def __init__(self, detail: str, status: int = 0, kind: str = "") -> None:
        super().__init__(detail)
        self.status = status
        self.kind = kind


class FarmUnavailable(FarmError):
    """The farm is down or full, or it lost the sandbox. The agent is not at fault, so give it no reward."""


def from_problem(status: int, problem: Mapping[str, Any]) -> FarmError:
    kind = str(problem.get("type", "")).partition("urn:rollfarm:")[2]
    detail = str(problem.get("detail") or f"the farm answered {status}")
    for cause in problem.get("errors") or ():
        said = f"{cause.get('location', '')}: {cause.get('message', '')}"
        if cause.get("message", "") not in detail:
            detail += f"; {said}"
    at_fault = status >= 500 or status in (408, 429) or kind == "sandbox_lost"
    return (FarmUnavailable if at_fault else FarmError)(detail, status, kind)


def as_os_error(error: FarmError, path: str) -> OSError | None:
    """Returns the error that the same call would raise on a local file, if there is one."""
    number = _FILE_ERRORS.get(error.kind)
    return None if number is None else OSError(number, os.strerror(number), path)
