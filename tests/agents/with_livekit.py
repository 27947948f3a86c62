"""LiveKit speaks, is interrupted, and speaks again. Its service is made by the manual's own lines, given on stdin."""

import asyncio
import json
import sys

from livekit.agents import APIConnectOptions, APIError, utils
from livekit.agents.tts import StreamAdapter
from livekit.agents.types import USERDATA_TIMED_TRANSCRIPT

LONG, SHORT = sys.argv[1:]


async def turn(tts, text, is_interrupted):
    heard = {"bytes": 0, "words": []}
    # An agent's session wraps a service that cannot stream in the same way, and interrupts by closing the stream.
    streaming = tts if tts.capabilities.streaming else StreamAdapter(tts=tts)
    async with streaming.stream(conn_options=APIConnectOptions(max_retry=0, timeout=60)) as stream:
        for word in text.split():
            stream.push_text(f"{word} ")
        stream.end_input()
        async for audio in stream:
            heard["bytes"] += audio.frame.data.nbytes
            heard["words"] += map(str, audio.frame.userdata.get(USERDATA_TIMED_TRANSCRIPT, ()))
            if is_interrupted:
                break
    return heard


async def main():
    made, turns, errors = {}, [], []
    async with utils.http_context.open():
        exec(sys.stdin.read(), made)
        try:
            turns = [await turn(made["tts"], LONG, True), await turn(made["tts"], SHORT, False)]
        except APIError as error:
            errors.append(str(error))
        await made["tts"].aclose()
    print(json.dumps({"turns": turns, "errors": errors}))


asyncio.run(main())
