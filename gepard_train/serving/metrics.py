"""What /metrics reports."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_LATENCIES = (0.01, 0.025, 0.05, 0.075, 0.1, 0.2, 0.3, 0.5, 1, 2, 5, 15)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()  # vLLM fills the global one.
        ProcessCollector(registry=registry)
        self.streams = Counter("gepard_streams", "Streams that have ended.", ["outcome"], registry=registry)
        self.refusals = Counter("gepard_refusals", "Requests that were refused.", ["status"], registry=registry)
        self.audio = Counter("gepard_audio_seconds", "Audio handed to clients.", registry=registry)
        self.first_audio = Histogram(
            "gepard_first_audio_seconds", "From a first utterance to its audio.", buckets=_LATENCIES, registry=registry
        )
        self.open = Gauge("gepard_streams_open", "Streams that are open.", registry=registry)
        self.queued = Gauge("gepard_streams_queued", "Streams that wait for a slot.", registry=registry)
        self.slots = Gauge("gepard_slots_in_use", "Utterances in the engine.", registry=registry)
        self.voices = Gauge("gepard_voices", "Voices, the default included.", registry=registry)
        for outcome in ("stopped", "capped", "cancelled", "failed"):
            self.streams.labels(outcome)
