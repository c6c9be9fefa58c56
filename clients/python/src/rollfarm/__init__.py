"""The client of a rollfarm farm. The adapters are `rollfarm.trl`, `rollfarm.inspect` and `rollfarm.harbor`."""

from ._client import AsyncClient
from ._errors import FarmError, FarmUnavailable
from ._records import Job, Outcome, Output, Page, Result, Snapshot, Taskset
from ._sandbox import AsyncProcess, AsyncSandbox
from ._sync import Client, Process, Sandbox

__all__ = [
    "AsyncClient",
    "AsyncProcess",
    "AsyncSandbox",
    "Client",
    "FarmError",
    "FarmUnavailable",
    "Job",
    "Outcome",
    "Output",
    "Page",
    "Process",
    "Result",
    "Sandbox",
    "Snapshot",
    "Taskset",
]
