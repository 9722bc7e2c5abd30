"""The wire protocols. Each turns its requests into a `GenerationRequest`, and its events into replies."""
