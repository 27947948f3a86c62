"""Gepard on stock vLLM, as a plugin. vLLM imports this in each of its processes, so it imports nothing itself."""

ARCHITECTURE = "GepardStreamingModel"


def register() -> None:
    from vllm import ModelRegistry

    if ARCHITECTURE not in ModelRegistry.get_supported_archs():
        ModelRegistry.register_model(ARCHITECTURE, f"{__name__}.model:{ARCHITECTURE}")
