#!/usr/bin/env python3
"""Greets the name in the path of a request."""

from http.server import BaseHTTPRequestHandler, HTTPServer


class Greeter(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.send_response(200)
        self.end_headers()
        self.wfile.write(f"Hello, {self.path[1:]}!".encode())


HTTPServer(("127.0.0.1", 8077), Greeter).serve_forever()
