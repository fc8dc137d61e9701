"""An OpenAI-compatible server over the engine. It needs the `serve` extra."""
