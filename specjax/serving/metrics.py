"""Prometheus metrics, under vLLM's names so that its dashboards work."""

import time
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from specjax.engine import Stats
from specjax.engine.request_state import RequestState

# From a millisecond to twenty minutes.
BUCKETS = [round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 1.5, 2.5, 4, 6)] + [1200]
TOKEN_BUCKETS = [step * 10**power for power in range(7) for step in (1, 2, 5)]


class Metrics:
    def __init__(self, model: str, drafts: int) -> None:
        self.registry = CollectorRegistry()

        def make(kind: Any, name: str, meaning: str, labels: tuple[str, ...] = (), **options: Any) -> Any:
            family = kind(name, meaning, ("model_name", "engine", *labels), registry=self.registry, **options)
            return family if labels else family.labels(model, "0")

        def histogram(name: str, meaning: str) -> Histogram:
            return make(Histogram, f"vllm:{name}_seconds", meaning, buckets=BUCKETS)

        def sizes(name: str, meaning: str) -> Histogram:
            return make(Histogram, f"vllm:request_{name}_tokens", meaning, buckets=TOKEN_BUCKETS)

        self.rounds = make(Counter, "vllm:spec_decode_num_drafts", "Rounds of draft and verify.")
        self.drafted = make(Counter, "vllm:spec_decode_num_draft_tokens", "Drafts made.")
        self.accepted = make(Counter, "vllm:spec_decode_num_accepted_tokens", "Drafts kept.")
        positions = make(Counter, "vllm:spec_decode_num_accepted_tokens_per_pos", "Drafts kept.", ("position",))
        self.accepted_at = [positions.labels(model, "0", position) for position in range(drafts)]
        self.prompt_tokens = make(Counter, "vllm:prompt_tokens", "Tokens of prompts, cached ones included.")
        self.generated = make(Counter, "vllm:generation_tokens", "Tokens of output.")
        self.prefix_queries = make(Counter, "vllm:prefix_cache_queries", "Prompt tokens looked for.")
        self.prefix_hits = make(Counter, "vllm:prefix_cache_hits", "Prompt tokens found.")
        reasons = make(Counter, "vllm:request_success", "Requests that ended.", ("finished_reason",))
        self.ended = {reason: reasons.labels(model, "0", reason) for reason in ("stop", "length", "abort")}
        self.preemptions = make(Counter, "vllm:num_preemptions", "Times that a request gave up its pages.")
        self.compilations = make(Counter, "specjax:compilations", "Programs lowered since the warm-up.")
        self.running = make(Gauge, "vllm:num_requests_running", "Requests in the batch.")
        self.waiting = make(Gauge, "vllm:num_requests_waiting", "Requests in the queue.")
        self.kv_usage = make(Gauge, "vllm:kv_cache_usage_perc", "The share of pages that requests hold.")
        self.first_token = histogram("time_to_first_token", "From arrival to the first text.")
        self.gap = histogram("inter_token_latency", "Between rounds that gave text.")
        self.per_token = histogram("request_time_per_output_token", "A request's mean, after its first token.")
        self.latency = histogram("e2e_request_latency", "From arrival to the last token.")
        self.queue_time = histogram("request_queue_time", "From arrival to joining the batch.")
        self.prefill_time = histogram("request_prefill_time", "From joining the batch to the first token.")
        self.decode_time = histogram("request_decode_time", "From the first token to the last.")
        self.prompt_size = sizes("prompt", "A request's prompt.")
        self.output_size = sizes("generation", "A request's output.")
        self.longest_output = sizes("max_num_generation", "The longest output among a call's choices.")


class Meter:
    """Adds one request's progress to the metrics, as it is made."""

    def __init__(self, metrics: Metrics, arrival: float) -> None:
        self._metrics, self._arrival = metrics, arrival
        self._last: tuple[float, Stats] | None = None

    def advance(self, stats: Stats) -> None:
        metrics, now = self._metrics, time.perf_counter()
        if self._last is None:
            metrics.first_token.observe(now - self._arrival)
            metrics.prompt_tokens.inc(stats.prompt_tokens)
            metrics.prefix_queries.inc(stats.prompt_tokens)
            metrics.prefix_hits.inc(stats.cached_tokens)
            metrics.generated.inc()
        else:
            metrics.gap.observe(now - self._last[0])
        before = self._last[1] if self._last else None

        def gained(name: str) -> int:
            return getattr(stats, name) - getattr(before, name, 0)

        metrics.rounds.inc(gained("rounds"))
        metrics.drafted.inc(gained("drafted"))
        metrics.accepted.inc(gained("accepted"))
        metrics.generated.inc(gained("rounds") + gained("accepted"))
        earlier = before.acceptance_histogram if before else ()
        for kept, counter in enumerate(metrics.accepted_at[: len(stats.acceptance_histogram)], 1):
            counter.inc(sum(stats.acceptance_histogram[kept:]) - sum(earlier[kept:]))
        self._last = now, stats

    def finish(self, state: RequestState, reason: str) -> None:
        metrics, stats, request, now = self._metrics, state.stats, state.core_request, time.perf_counter()
        metrics.ended[reason].inc()
        if reason != "abort":
            metrics.latency.observe(now - self._arrival)
            metrics.queue_time.observe(request.first_admitted - self._arrival)
            metrics.prefill_time.observe(max(0.0, now - request.first_admitted - stats.decode_seconds))
            metrics.decode_time.observe(stats.decode_seconds)
            metrics.prompt_size.observe(stats.prompt_tokens)
            metrics.output_size.observe(len(state.output))
        if stats.rounds:
            metrics.per_token.observe(stats.decode_seconds / (stats.rounds + stats.accepted))
