"""What a worker tells the fleet about itself."""

import os
import secrets
import socket
import time

import msgspec

from tokenmill import __version__
from tokenmill.broker.fleet import WorkerReport
from tokenmill.broker.matching import Abilities, features_offered
from tokenmill.catalog import ModelCard
from tokenmill_worker.interface import Engine

_SHORTEST_RATE_SECONDS = 0.9


class Reporter:
    def __init__(
        self,
        card: ModelCard,
        engine: Engine,
        *,
        weights: str,
        device: str,
        continues_across_weights: bool = False,
    ) -> None:
        self._engine = engine
        host = socket.gethostname()
        self.identity = WorkerReport(
            # A restarted container may have the same host name and process id.
            id=f"{host}-{os.getpid()}-{secrets.token_hex(3)}",
            model=card.name,
            fingerprint=card.exact_fingerprint or card.fingerprint,
            weights=weights,
            host=host,
            pid=os.getpid(),
            device=device,
            version=__version__,
            started_at=time.time(),
            max_batch=engine.capacity.sequences,
            kv_cache_tokens=engine.capacity.tokens,
            abilities=Abilities(
                fingerprint=card.fingerprint,
                max_model_len=min(engine.capacity.max_model_len, card.context_length),
                features=features_offered(engine.capacity.plugins),
                continues_across_weights=continues_across_weights,
                refusals=dict(engine.capacity.refusals),
            ),
        )
        self._tokens_per_second = 0.0
        self._measured = (time.monotonic(), engine.stats.generated_tokens)

    def report(self, running_jobs: int) -> WorkerReport:
        stats = self._engine.stats
        now, (then, tokens_then) = time.monotonic(), self._measured
        if now - then >= _SHORTEST_RATE_SECONDS:
            self._tokens_per_second = (stats.generated_tokens - tokens_then) / (now - then)
            self._measured = (now, stats.generated_tokens)
        return msgspec.structs.replace(
            self.identity,
            running_jobs=running_jobs,
            running_sequences=stats.running_sequences if running_jobs else 0,
            kv_usage=stats.kv_usage if running_jobs else 0.0,
            generated_tokens=stats.generated_tokens,
            tokens_per_second=round(self._tokens_per_second, 1),
        )
