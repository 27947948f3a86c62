"""What both protocols' requests share, and how a bad one is explained."""

import json
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from gepard_train.errors import first_line, suggestion
from gepard_train.serving.formats import HIGHEST_RATE, LOWEST_RATE
from gepard_train.serving.refusals import Refusal
from gepard_train.settings import Speed


def only(*neutral: object) -> Any:
    """A field of the protocol that the model has no means to honour. Values that ask for nothing pass."""

    def check(value: object) -> object:
        if value not in neutral:
            allowed = f", or send {json.dumps(neutral[0])}" if neutral else ""
            raise ValueError(f"this server does not support it. Leave it out{allowed}")
        return value

    return AfterValidator(check)


def _voice_id(value: object) -> object:
    if not isinstance(value, dict):
        return value
    if value.get("mode", "id") != "id" or (value.keys() - {"mode"}) != {"id"}:
        others = ", ".join(sorted(value.keys() - {"id", "mode"})) or "that"
        raise ValueError(f'{others} is not supported. Give a name, or {{"id": name}}; upload a recording to clone it')
    return value["id"]


Name = Annotated[str, Field(min_length=1, max_length=256)]
VoiceId = Annotated[Name, BeforeValidator(_voice_id)]
Rate = Annotated[int, Field(ge=LOWEST_RATE, le=HIGHEST_RATE)]
Language = Annotated[str, Field(pattern=r"^[A-Za-z]{2,8}([-_][A-Za-z0-9]{2,8}){0,2}$")]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_unset(cls, fields: Any) -> Any:
        return (
            {key: value for key, value in fields.items() if value is not None} if isinstance(fields, dict) else fields
        )


class Speaking(Body):
    """Beyond both protocols: Gepard's own settings. Unset, the server's hold."""

    voice: VoiceId
    language: Language | None = None
    seed: int | None = Field(default=None, ge=0, lt=2**63)
    speed: Speed | None = None
    trim_silence: bool | None = None
    temperature: float | None = Field(default=None, le=100)
    top_k: int | None = Field(default=None, le=2**31)
    repetition_penalty: float | None = Field(default=None, ge=0.01, le=100)
    cfg_scale: float | None = Field(default=None, le=100)
    cfg_frames: int | None = Field(default=None, le=2**31)
    max_frames: int | None = None
    stop_threshold: float | None = None


Parsed = TypeVar("Parsed", bound=BaseModel)


def json_object(raw: bytes | str) -> dict[str, Any]:
    try:
        fields = json.loads(raw)
    except (ValueError, RecursionError) as error:
        raise Refusal(400, f"The request is not valid JSON in UTF-8 ({first_line(error)}).") from None
    if not isinstance(fields, dict):
        raise Refusal(400, "The request must be a JSON object.")
    return fields


def parse(kind: type[Parsed], fields: dict[str, Any]) -> Parsed:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        problems = [(".".join(map(str, problem["loc"]))[:80], problem) for problem in error.errors()[:8]]
    sentences = []
    for name, problem in problems:
        if problem["type"] == "extra_forbidden":
            sentences.append(f"The field '{name}' is not supported.{suggestion(name, kind.model_fields)}")
        elif problem["type"] == "missing":
            sentences.append(f"The field '{name}' is missing.")
        else:
            sentences.append(f"{name}: {problem['msg'].removeprefix('Value error, ')}.")
    raise Refusal(400, " ".join(sentences), problems[0][0])
