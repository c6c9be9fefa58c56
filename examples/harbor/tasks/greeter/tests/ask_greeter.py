"""Asks the running server to greet each name on standard input."""

import sys
from http.client import HTTPConnection

for name in sys.stdin.read().split():
    connection = HTTPConnection("127.0.0.1", 8077)
    connection.request("GET", f"/{name}")
    assert connection.getresponse().read().decode() == f"Hello, {name}!"
