"""Text alone: cutting it into sentences, telling its language, and counting word errors."""
