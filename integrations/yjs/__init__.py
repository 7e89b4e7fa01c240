"""A flow's `Text` as a Yjs document (binding.py), and a y-websocket server for it (server.py, rooms.py, editor.py).

encoding.py reads a client's bytes, and document.py checks what they mean before pycrdt sees any of it.
"""

from .binding import TextBinding
from .server import YjsApp, serve

__all__ = ["TextBinding", "YjsApp", "serve"]
