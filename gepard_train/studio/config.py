"""The studio's settings and limits."""

import os
from pathlib import Path

from pydantic import Field, PositiveInt

from gepard_train.errors import require
from gepard_train.serving.config import ServerConfig, is_loopback
from gepard_train.settings import Settings

PASSWORD_VARIABLE = "GEPARD_STUDIO_PASSWORD"


class StudioConfig(Settings):
    workspace: Path = Path("runs")
    """The folder that holds a folder for each voice. The studio serves no file from outside it."""
    host: str = "127.0.0.1"
    """The address to listen on. Any but loopback needs a password."""
    port: int = Field(default=7860, ge=0, le=65_535)
    """0 takes a free one."""
    password: str | None = Field(default=None, repr=False)
    """What the browser asks for, with any user name. GEPARD_STUDIO_PASSWORD keeps it out of the process list."""
    max_upload_mb: PositiveInt = 4_000
    """The size of one uploaded file. An hour of 48 kHz stereo WAV is about 700 MB."""
    device: str = "auto"
    """cpu, cuda or cuda:N, for speaking on the Choose screen. Jobs choose their own."""

    @property
    def secret(self) -> str | None:
        return self.password or os.environ.get(PASSWORD_VARIABLE) or None

    def check(self) -> None:
        require(
            is_loopback(self.host) or self.secret,
            f"host={self.host} lets other machines in, so it needs a password. Set {PASSWORD_VARIABLE}, or add "
            "password=.",
        )
        require(not self.workspace.is_file(), f"workspace={self.workspace} is a file. Give a folder.")

    def address(self) -> ServerConfig:
        """In the form that the speech server binds."""
        return ServerConfig(host=self.host, port=self.port, api_key=self.secret)
