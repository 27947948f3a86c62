"""Pipecat speaks, is interrupted, and speaks again. Its service is made by the manual's own lines, given on stdin."""

import asyncio
import json
import sys

from pipecat.frames import frames
from pipecat.pipeline.pipeline import Pipeline
from pipecat.processors.frame_processor import FrameProcessor
from pipecat.tests.utils import run_test

LONG, SHORT = sys.argv[1:]


class Listener(FrameProcessor):
    """Stands where the transport would. It interrupts at the first audio, as a caller might."""

    def __init__(self):
        super().__init__()
        self.turns = [{"bytes": 0, "words": []}]

    async def process_frame(self, frame, direction):
        await super().process_frame(frame, direction)
        if isinstance(frame, frames.TTSAudioRawFrame):
            self.turns[-1]["bytes"] += len(frame.audio)
            heard.set()
        elif isinstance(frame, frames.TTSTextFrame):
            self.turns[-1]["words"].append(frame.text)
        elif isinstance(frame, frames.InterruptionFrame):
            self.turns.append({"bytes": 0, "words": []})
            interrupted.set()
        await self.push_frame(frame, direction)


class Agent(FrameProcessor):
    """Stands where the language model would."""

    async def answer(self, text):
        await self.push_frame(frames.LLMFullResponseStartFrame())
        for word in text.split():
            await self.push_frame(frames.LLMTextFrame(f"{word} "))
        await self.push_frame(frames.LLMFullResponseEndFrame())

    async def process_frame(self, frame, direction):
        await super().process_frame(frame, direction)
        if not isinstance(frame, frames.TranscriptionFrame):
            return await self.push_frame(frame, direction)
        await self.answer(LONG)
        await asyncio.wait_for(heard.wait(), 60)
        await self.push_frame(frames.InterruptionFrame())
        await asyncio.wait_for(interrupted.wait(), 60)
        await self.answer(SHORT)


async def main():
    made, listener = {}, Listener()
    exec(sys.stdin.read(), made)
    pipeline = Pipeline([Agent(), made["tts"], listener])
    _, upwards = await run_test(pipeline, frames_to_send=[frames.TranscriptionFrame("Hi.", "", "")], start_timeout=60)
    errors = [frame.error for frame in upwards if isinstance(frame, frames.ErrorFrame)]
    print(json.dumps({"turns": listener.turns, "errors": errors}))


heard, interrupted = asyncio.Event(), asyncio.Event()
asyncio.run(main())
