"""A way to one of the tests' servers that can be cut, so that the server seems to go away."""

import select
import socket
import socketserver
import threading
import urllib.parse
from contextlib import contextmanager, suppress


@contextmanager
def relay(uri, is_away):
    """Yields another URI for the server. It drops a connection when `is_away` says so of what the client sends."""
    port = urllib.parse.urlsplit(uri).port

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)) as server:
                other = {self.request: server, server: self.request}
                while True:
                    sender = select.select(list(other), [], [])[0][0]
                    if not (data := sender.recv(1 << 16)) or (sender is self.request and is_away(data)):
                        return
                    other[sender].sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as listener:
        listener.daemon_threads = True
        threading.Thread(target=listener.serve_forever, args=[0.05], daemon=True).start()
        yield f"http://127.0.0.1:{listener.server_address[1]}"
        listener.shutdown()
