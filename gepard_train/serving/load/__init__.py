"""The load test, for any server with OpenAI's speech route."""
