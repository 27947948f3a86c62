"""Taking the address, before the model loads: a port in use should not cost a minute to find."""

import os
import socket
import ssl

from gepard_train.errors import GepardError, first_line
from gepard_train.serving.config import ServerConfig


def _check_certificate(config: ServerConfig) -> None:
    if config.tls_certificate:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(config.tls_certificate, config.tls_key, "")
        except OSError as error:
            raise GepardError(
                f"tls_certificate={config.tls_certificate} and tls_key={config.tls_key} cannot be used "
                f"({first_line(error)}). Give a PEM certificate and its unencrypted key."
            ) from error


def bind(config: ServerConfig) -> tuple[socket.socket, str]:
    """The socket, which does not listen yet, and its URL."""
    config.check()
    _check_certificate(config)
    is_v6 = ":" in config.host
    # asyncio turns Nagle's delay off only on sockets that name their protocol.
    listener = socket.socket(socket.AF_INET6 if is_v6 else socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name != "nt")
        listener.bind((config.host, config.port))
    except OSError as error:
        listener.close()
        raise GepardError(
            f"Cannot listen on host={config.host} port={config.port} ({error.strerror}). Choose another."
        ) from error
    host = f"[{config.host}]" if is_v6 else config.host
    return listener, f"{'https' if config.tls_certificate else 'http'}://{host}:{listener.getsockname()[1]}"
