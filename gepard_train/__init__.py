"""Train, fine-tune and run Gepard text-to-speech models.

The names below are the whole public API. Submodules may change between releases.
"""

from typing import TYPE_CHECKING, Any

from gepard_train.errors import GepardError

if TYPE_CHECKING:
    from gepard_train.synthesis.api import Speech, Synthesiser, load

__version__ = "0.1.0"
__all__ = ["GepardError", "Speech", "Synthesiser", "load"]


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, and `gepard-train --help` must not wait for it.
    if name in __all__:
        from gepard_train.synthesis import api

        return getattr(api, name)
    raise AttributeError(f"module 'gepard_train' has no attribute '{name}'")
