"""The load test's settings."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveInt, field_validator

from gepard_train.settings import Seed, Settings


class LoadConfig(Settings):
    url: str
    """The server, such as http://127.0.0.1:8000, with or without /v1/audio/speech."""
    concurrency: list[Annotated[int, Field(ge=1, le=4_096)]] = Field(default_factory=list)
    """Clients that each ask again as soon as they have their audio. Several, as in 1,16, run in turn."""
    rate: list[Annotated[float, Field(gt=0, le=2_000)]] = Field(default_factory=list)
    """Requests a second that arrive at random (Poisson), however the server copes. With neither key: concurrency=1."""
    seconds: float = Field(default=20, gt=0, le=86_400)
    """How long each level goes on starting requests."""
    grace_seconds: NonNegativeFloat = 30
    """How long those still under way then get, and the limit on the one warm-up request."""
    texts: Path | None = None
    """A file with one text a line. Unset: eight sentences of a voice agent."""
    encoding: str | None = None
    """That file's encoding, if it is not UTF-8, UTF-16 or Windows-1252."""
    voice: list[str] = Field(default=["default"], min_length=1)
    """The voice to ask for. Repeat the key for several."""
    model: str | None = None
    """The model to ask for. Unset: the first that the server lists."""
    format: Literal["wav", "pcm"] = "wav"
    """The response_format to ask for."""
    pcm_rate: PositiveInt = 24_000
    """The rate of the server's pcm, which has no header to tell it. vLLM-Omni's Gepard has 22050."""
    body: str = "{}"
    """More fields for each request, as JSON, such as {"seed": 1}. null takes one of ours out."""
    buffer_ms: NonNegativeFloat = 0
    """How long the imagined player waits after its first audio before it plays."""
    api_key: str | None = Field(default=None, repr=False)
    """The server's key, if it needs one."""
    seed: Seed = 0
    """For the arrivals and the choice of texts."""
    out: Path | None = None
    """A JSON file for the figures."""
    overwrite: bool = False
    """Replace out if it exists."""

    @field_validator("concurrency", "rate", mode="before")
    @classmethod
    def _split_at_commas(cls, values: Any) -> Any:
        return [part for value in values for part in str(value).split(",")] if isinstance(values, list) else values
