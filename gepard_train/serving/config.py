"""The server's settings and limits, and taking its address before the model loads."""

import ipaddress
import json
import os
import re
import socket
import ssl
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from gepard_train.errors import GepardError, first_line, require
from gepard_train.synthesis.config import MAX_FRAMES, Sampling
from gepard_train.synthesis.inputs import MAX_LONG_CHARACTERS
from gepard_train.synthesis.reading import ReadingConfig

KEY_VARIABLE = "GEPARD_API_KEY"


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def host_name(url: str) -> str | None:
    try:
        return urlsplit(url).hostname
    except ValueError:
        return None


def json_key(key: str, text: str, example: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    require(isinstance(value, dict), f"{key}={text} is not a JSON object. Write it like {key}='{example}'.")
    return value


class ServerConfig(ReadingConfig, Sampling):
    """The sampling keys and speed are defaults, which a request may replace."""

    checkpoint: str = "nineninesix/gepard-1.0"
    """A folder, a run, an adapter or a Hub name. engine=vllm needs a merged one."""
    engine: Literal["torch", "vllm"] = "torch"
    """What generates the frames."""
    voices: Path | None = None
    """A folder of recordings, 3 to 15 seconds each, and of LoRA runs of the checkpoint. Each is a voice of its name."""
    aliases: dict[str, str] = Field(default_factory=dict)
    """Other names for voices, as in aliases.alloy=anna. Clients' stock voices otherwise mean the default one."""
    voice_store: Path | None = None
    """A folder to keep uploaded voices in. Unset: one in runs/voices/ that is named after the checkpoint."""
    host: str = "127.0.0.1"
    """The address to listen on. Any but loopback needs an API key."""
    port: int = Field(default=8000, ge=0, le=65_535)
    """0 takes a free one."""
    api_key: str | None = Field(default=None, repr=False)
    """What clients must send. The variable GEPARD_API_KEY keeps it out of the process list."""
    allowed_hosts: list[str] = Field(default_factory=list)
    """Names besides localhost under which a server without a key answers, such as host.docker.internal."""
    tls_certificate: Path | None = None
    """A PEM certificate, for https and wss."""
    tls_key: Path | None = None
    """Its private key, unless the same file holds it."""
    device: str = "auto"
    """cpu, cuda or cuda:N. With engine=vllm, for the codec only."""
    threads: PositiveInt | None = None
    """torch's CPU threads. Unset: all cores."""
    trim_silence: bool = True
    """Drop the silence before a stream's first sound."""
    first_chunk_frames: int = Field(default=2, ge=1, le=64)
    """Frames of 46 ms in the first chunk. More start later, and ride out longer hiccups."""
    max_streams: PositiveInt = 64
    """Utterances that are generated at once."""
    max_queue: NonNegativeInt = 192
    """Further streams that may be open. Beyond them the answer is 429."""
    max_characters: int = Field(default=20_000, ge=1, le=MAX_LONG_CHARACTERS)
    """In a request, or waiting in a WebSocket context."""
    max_upload_mb: PositiveFloat = 25
    """The size of an uploaded recording."""
    max_voices: NonNegativeInt = 1_000
    """Uploaded voices that are kept. 0 turns uploads off."""
    idle_seconds: PositiveFloat = 60
    """A client that neither reads nor sends for this long loses its stream."""
    vllm_handles: int | None = Field(default=None, ge=1, le=2**22)
    """Frames that vLLM's requests may hold at once. Unset: 512 for each of max_streams, and at least 4,000."""
    vllm_args: str = "{}"
    """vLLM's own engine arguments as JSON, such as {"gpu_memory_utilization": 0.5}."""

    @property
    def key(self) -> str | None:
        return self.api_key or os.environ.get(KEY_VARIABLE) or None

    @property
    def store_folder(self) -> Path:
        """Each checkpoint has its own, since another may be served to other people, or have another codec."""
        path = Path(self.checkpoint).expanduser()
        name = os.path.relpath(path) if path.exists() else self.checkpoint.partition("@")[0]
        return (self.voice_store or Path("runs/voices", "--".join(re.findall(r"[\w.-]*\w", name)))).absolute()

    @property
    def host_names(self) -> set[str | None]:
        """Those of `allowed_hosts`, without any scheme or port."""
        names = (name.strip() for listed in self.allowed_hosts for name in listed.split(","))
        return {host_name(name if "//" in name else f"//{name}") for name in names}

    @property
    def handles(self) -> int:
        return self.vllm_handles or max(512 * self.max_streams, MAX_FRAMES)

    @property
    def max_json_bytes(self) -> int:
        """JSON can spend 12 bytes on one character."""
        return 12 * self.max_characters + 16_384

    def engine_arguments(self) -> dict[str, Any]:
        return json_key("vllm_args", self.vllm_args, '{"gpu_memory_utilization": 0.5}')

    def check(self) -> None:
        require(
            is_loopback(self.host) or self.key,
            f"host={self.host} lets other machines in, so it needs an API key. Set {KEY_VARIABLE}, or add api_key=.",
        )
        require(
            all(name and "*" not in name for name in self.host_names),
            "allowed_hosts= takes whole names, such as host.docker.internal. To allow any name, set api_key=.",
        )
        require(self.tls_certificate or not self.tls_key, "tls_key= needs its certificate. Add tls_certificate=.")
        require(
            self.engine == "vllm" or not (self.engine_arguments() or self.vllm_handles),
            "vllm_args= and vllm_handles= do nothing with engine=torch. Add engine=vllm.",
        )
        self.engine_arguments()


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
