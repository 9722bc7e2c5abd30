"""What /metrics reports."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from specdec.engine import Engine
from specdec.results import Result
from specdec.server.models import Models
from specdec.server.store import ResponseStore

SECONDS = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 200)

_ENGINE_GAUGES: dict[str, tuple[str, Callable[[Engine], float]]] = {
    "sequences_running": ("Choices that hold a slot.", lambda engine: engine.running),
    "sequences_waiting": ("Choices in the queue.", lambda engine: engine.waiting),
    "slots": ("Choices that can run at once.", lambda engine: engine.max_sequences),
    "queue_limit": ("Choices that can wait.", lambda engine: engine.max_queue),
    "cache_capacity_bytes": ("What the KV cache may take.", lambda engine: engine.cache_memory.capacity),
    "cache_in_use_bytes": ("Held by running requests and pins.", lambda engine: engine.cache_memory.in_use),
    "cache_idle_bytes": ("Prefixes that are kept for later.", lambda engine: engine.cache_memory.idle),
}


class _LoadedModels(Collector):
    """Reads the gauges when they are asked for, so that a model's go when it does."""

    def __init__(self, models: Models) -> None:
        self._models = models

    def collect(self) -> Iterator[GaugeMetricFamily]:
        engines = self._models.engines
        loaded = GaugeMetricFamily("specdec_model_loaded", "1 while a model is in memory.", labels=["model"])
        for name in self._models.sources:
            loaded.add_metric([name], name in engines)
        yield loaded
        for metric, (description, read) in _ENGINE_GAUGES.items():
            family = GaugeMetricFamily(f"specdec_{metric}", description, labels=["model"])
            for name, engine in engines.items():
                family.add_metric([name], read(engine))
            yield family


class Metrics:
    """Labels take only values that the server chose, so no client can make the registry grow."""

    def __init__(self, models: Models, store: ResponseStore) -> None:
        self.registry = registry = CollectorRegistry()  # not the global one: a process may hold two apps
        ProcessCollector(registry=registry)
        registry.register(_LoadedModels(models))

        def counter(name: str, description: str, *labels: str) -> Counter:
            return Counter(f"specdec_{name}", description, ("model", *labels), registry=registry)

        def histogram(name: str, description: str) -> Histogram:
            return Histogram(
                f"specdec_{name}_seconds", description, ["model"], registry=registry, buckets=SECONDS
            )

        def gauge(name: str, description: str, *labels: str) -> Gauge:
            return Gauge(f"specdec_{name}", description, labels, registry=registry)

        self._responses = Counter(
            "specdec_http_responses", "By route and status.", ("route", "status"), registry=registry
        )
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
        self._hit_rate = gauge("cache_hit_rate", "The share of all prompt tokens that were cached.", "model")
        self._totals: dict[str, tuple[int, int]] = {}
        """Each model's cached tokens and prompt tokens."""
        gauge("stored_responses_bytes", "Of responses that can be continued.").set_function(
            lambda: store.size
        )
        for name in models.sources:  # a rate needs the zero before the first request
            for metric in (self._prompt, self._cached, self._generated, self._rounds):
                metric.labels(name)

    def count_response(self, route: str, status: int) -> None:
        self._responses.labels(route, status).inc()

    def record(self, model: str, result: Result, seconds: float, counts_cached: bool) -> None:
        """Leave out a count of cached tokens that would tell whoever reads it how the prompt begins."""
        stats = result.stats
        cached_tokens = stats.cached_tokens if counts_cached else 0
        self.finished.labels(model, result.finish_reason).inc()
        self._prompt.labels(model).inc(stats.prompt_tokens)
        self._cached.labels(model).inc(cached_tokens)
        cached, read = self._totals.get(model, (0, 0))
        cached, read = self._totals[model] = cached + cached_tokens, read + stats.prompt_tokens
        self._hit_rate.labels(model).set(cached / max(read, 1))
        self._generated.labels(model).inc(len(result.token_ids))
        self._rounds.labels(model).inc(stats.rounds)
        for drafter, count in stats.drafted_by.items():
            self._drafted.labels(model, drafter).inc(count)
            self._accepted.labels(model, drafter).inc(stats.accepted_by.get(drafter, 0))
        self._duration.labels(model).observe(seconds)
        if result.token_ids:
            self._first_token.labels(model).observe(stats.time_to_first_token)
        if stats.tokens_per_second:
            self._per_token.labels(model).observe(1 / stats.tokens_per_second)
