"""A way to one of the tests' servers that can be cut, so that the server seems to go away."""

import select
import socket
import socketserver
import threading
import urllib.parse
from contextlib import contextmanager, suppress


@contextmanager
def relay(uri, is_away=lambda _: False, *, answer=lambda _: None):
    """Yields another URI for the server.

    Of what the client sends, `is_away` says whether to drop the connection, and `answer` may give a status and
    headers to send in the server's place.
    """
    port = urllib.parse.urlsplit(uri).port

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)) as server:
                other = {self.request: server, server: self.request}
                while True:
                    sender = select.select(list(other), [], [])[0][0]
                    if not (data := sender.recv(1 << 16)) or (sender is self.request and is_away(data)):
                        return
                    if sender is self.request and (head := answer(data)):
                        sender.sendall(f"HTTP/1.1 {head}\r\ncontent-length: 0\r\nconnection: close\r\n\r\n".encode())
                        return
                    other[sender].sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as listener:
        listener.daemon_threads = True
        threading.Thread(target=listener.serve_forever, args=[0.05], daemon=True).start()
        yield f"http://127.0.0.1:{listener.server_address[1]}"
        listener.shutdown()
