"""Streaming speech over HTTP and WebSockets, and measuring such a server."""
