"""Listing, uploading, renaming and deleting voices, in both protocols."""

from datetime import UTC, datetime
from functools import partial
from itertools import takewhile
from operator import is_not
from typing import Annotated, Any, Literal, TypeVar

from fastapi import APIRouter, Request, Response
from pydantic import Field
from starlette.datastructures import UploadFile

from gepard_train.prompt import primary_language
from gepard_train.serving.bodies import Body, Language, Name, json_object, parse
from gepard_train.serving.refusals import Refusal
from gepard_train.serving.service import Service
from gepard_train.serving.voices import ServedVoice

UPLOAD_PATHS = ("/voices/clone", "/v1/audio/voices")


class CartesiaUpload(Body):
    name: Name
    language: Language | None = None
    description: Annotated[str, Field(max_length=2_000)] = ""
    # Our page's own: a recording that is a voice already keeps its name, description and language.
    keep_existing: bool = False


class OpenAIUpload(Body):
    name: Name
    consent: Name | None = None  # The client must send one. It names a record at OpenAI, which nothing here can check.
    type: Literal["audio_sample"] = "audio_sample"


class Description(Body):
    name: Name | None = None
    description: Annotated[str, Field(max_length=2_000)] | None = None


class Listing(Body):
    limit: int | None = Field(default=None, ge=1)
    starting_after: str | None = None
    ending_before: str | None = None
    q: str = ""
    is_owner: bool | None = None
    language: str = ""
    # Nothing here has these. A filter on them leaves no voice, and there is nothing more to expand or include.
    is_starred: bool = False
    gender: str = ""
    expand: str = ""
    expand_list: str = Field(default="", alias="expand[]")
    include_archived: bool = False

    def matches(self, voice: ServedVoice) -> bool:
        language = voice.upload and voice.upload.language
        return (
            self.q.casefold() in f"{voice.id} {voice.name}".casefold()
            and self.is_owner in (None, voice.upload is not None)
            and not (self.language and language and primary_language(language) != primary_language(self.language))
            and not (self.is_starred or self.gender)
        )


Form = TypeVar("Form", bound=Body)


async def _read_upload(request: Request, kind: type[Form], field: str) -> tuple[Form, bytes]:
    async with request.form(max_files=1, max_fields=16) as form:
        file = form.get(field)
        if not isinstance(file, UploadFile):
            raise Refusal(400, f"{field}: send the recording itself, as a file in a multipart form.", field)
        return parse(kind, {key: value for key, value in form.items() if key != field}), await file.read()


def _for_cartesia(voice: ServedVoice) -> dict[str, Any]:
    return {
        "id": voice.id,
        "name": voice.name,
        "description": voice.upload.description if voice.upload else "",
        "language": voice.upload and voice.upload.language,
        "created_at": datetime.fromtimestamp(voice.created_at, UTC).isoformat(),
        "is_owner": voice.upload is not None,
        "access": "private",
        "visibility": "all",
        "tagline": "",
        "locales": [],
        "user_id": "",
    }


def router(service: Service) -> APIRouter:
    routes, voices = APIRouter(), service.voices

    @routes.get("/voices")
    async def listing(request: Request) -> dict[str, Any]:
        asked, found = parse(Listing, dict(request.query_params)), voices.all()
        if asked.starting_after:
            found = found[found.index(voices.find(asked.starting_after)) + 1 :]
        if asked.ending_before:
            found = list(takewhile(partial(is_not, voices.find(asked.ending_before)), found))
        found = list(filter(asked.matches, found))
        page = found[-(asked.limit or 0) :] if asked.ending_before else found[: asked.limit]
        return {"data": [_for_cartesia(voice) for voice in page], "has_more": len(page) < len(found)}

    @routes.get("/v1/audio/voices")
    async def listing_for_open_webui() -> dict[str, Any]:
        return {"voices": [{"id": voice.id, "name": voice.name} for voice in voices.all()]}

    @routes.post("/voices/clone")
    async def clone(request: Request) -> dict[str, Any]:
        form, audio = await _read_upload(request, CartesiaUpload, "clip")

        def upload() -> ServedVoice:
            known = {voice.id: voice.upload for voice in voices.all()}
            voice = voices.upload(audio, form.name, form.description, form.language)
            earlier = known.get(voice.id) if form.keep_existing else None
            return voices.upload(audio, earlier.name, earlier.description, earlier.language) if earlier else voice

        return _for_cartesia(await service.change_voices(upload))

    @routes.get("/voices/{name}")
    async def one(name: str) -> dict[str, Any]:
        return _for_cartesia(voices.find(name))

    @routes.patch("/voices/{name}")
    async def describe(name: str, request: Request) -> dict[str, Any]:
        changes = parse(Description, json_object(await request.body())).model_dump(exclude_none=True)
        return _for_cartesia(await service.change_voices(partial(voices.describe, name, changes)))

    @routes.delete("/voices/{name}")
    async def delete(name: str) -> Response:
        await service.change_voices(partial(voices.delete, name))
        return Response(status_code=204)

    @routes.post("/v1/audio/voices")
    async def create(request: Request) -> dict[str, Any]:
        form, audio = await _read_upload(request, OpenAIUpload, "audio_sample")
        voice = await service.change_voices(partial(voices.upload, audio, form.name, "", None))
        created = int(voice.created_at)
        return {"id": voice.id, "name": voice.name, "created_at": created, "object": "audio.voice", "type": form.type}

    @routes.delete("/v1/audio/voices/{name}")
    async def remove(name: str) -> dict[str, Any]:
        await service.change_voices(partial(voices.delete, name))
        return {"id": name, "deleted": True, "object": "audio.voice.deleted"}

    return routes
