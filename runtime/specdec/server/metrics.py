"""What /metrics reports."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from specdec.engine import Engine
from specdec.results import Result

SECONDS = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 200)


class Metrics:
    """Labels take only values that the server chose, so no client can make the registry grow."""

    def __init__(self, engine: Engine) -> None:
        self.registry = registry = CollectorRegistry()  # not the global one: a process may hold two apps
        ProcessCollector(registry=registry)

        def counter(name: str, description: str, *labels: str) -> Counter:
            return Counter(f"specdec_{name}", description, labels, registry=registry)

        def histogram(name: str, description: str) -> Histogram:
            return Histogram(f"specdec_{name}_seconds", description, registry=registry, buckets=SECONDS)

        def gauge(name: str, description: str) -> Gauge:
            return Gauge(f"specdec_{name}", description, registry=registry)

        self.responses = counter("http_responses", "Responses by route and status.", "route", "status")
        self.finished = counter("sequences_finished", "Choices by how they ended.", "reason")
        self._prompt = counter("prompt_tokens", "Prompt tokens, the cached ones included.")
        self._cached = counter("cached_tokens", "Prompt tokens that were found in the cache.")
        self._generated = counter("generated_tokens", "Tokens generated.")
        self._rounds = counter("rounds", "Passes of the target that gave tokens, summed over choices.")
        self._drafted = counter("drafted_tokens", "Draft tokens verified.", "drafter")
        self._accepted = counter("accepted_tokens", "Draft tokens accepted.", "drafter")
        self._first_token = histogram("time_to_first_token", "Until a choice's first token, queue included.")
        self._per_token = histogram("time_per_token", "A choice's mean time between tokens.")
        self._duration = histogram("sequence_duration", "From arrival to a choice's last token.")
        gauge("sequences_running", "Choices that hold a slot.").set_function(lambda: engine.running)
        gauge("sequences_waiting", "Choices in the queue.").set_function(lambda: engine.waiting)
        gauge("slots", "Choices that can run at once.").set(engine.max_sequences)
        gauge("queue_limit", "Choices that can wait.").set(engine.max_queue)

    def record(self, result: Result, seconds: float, counts_cached: bool) -> None:
        """Leave out a count of cached tokens that would tell whoever reads it how the prompt begins."""
        stats = result.stats
        self.finished.labels(result.finish_reason).inc()
        self._prompt.inc(stats.prompt_tokens)
        self._cached.inc(stats.cached_tokens if counts_cached else 0)
        self._generated.inc(len(result.token_ids))
        self._rounds.inc(stats.rounds)
        for drafter, count in stats.drafted_by.items():
            self._drafted.labels(drafter).inc(count)
            self._accepted.labels(drafter).inc(stats.accepted_by.get(drafter, 0))
        self._duration.observe(seconds)
        if result.token_ids:
            self._first_token.observe(stats.time_to_first_token)
        if stats.tokens_per_second:
            self._per_token.observe(1 / stats.tokens_per_second)
