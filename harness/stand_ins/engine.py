"""What lies behind every wire format: running requests, a prefix cache, and the flaws."""

import asyncio
from collections.abc import AsyncGenerator, Coroutine, Iterable, Sequence
from dataclasses import replace

from harness.stand_ins.model import Model
from harness.stand_ins.options import Flaw, Options
from harness.stand_ins.sampler import Rules, Sampling, Token, draw_tokens
from tokenmill.catalog import ModelCard

BLOCK_SIZE = 16
_STALL_POLL_SECONDS = 0.01


class GenerationFailed(Exception):
    """A request that was accepted has failed."""


class Engine:
    def __init__(self, card: ModelCard, options: Options, rules: Rules) -> None:
        self.model = Model(card, options.weights)
        self.flaws = set(options.flaws)
        """May be changed at any time."""
        self.num_running = 0
        self.num_failures = 0
        """So many of the next requests fail after `tokens_before_failure` tokens."""
        self.tokens_before_failure = 0
        self._card = card
        self._rules = rules
        self._token_seconds = options.token_seconds
        self._places = asyncio.Semaphore(options.max_sequences)
        self._tasks: set[asyncio.Task[None]] = set()
        self._blocks: set[int] = set()

    def detokenize(self, token_ids: Iterable[int], *, skip_special_tokens: bool = False) -> str:
        shift = Flaw.OTHER_TOKENIZER in self.flaws
        return self._card.tokenizer.decode(
            ((each + shift) % self._card.vocab_size for each in token_ids),
            skip_special_tokens=skip_special_tokens,
        )

    def cache(self, prompt: Sequence[int], salt: str | None) -> int:
        """Stores a prompt, and returns how many of its tokens were there already."""
        key, num_cached = hash(salt), 0
        for end in range(BLOCK_SIZE, len(prompt), BLOCK_SIZE):
            key = hash((key, *prompt[end - BLOCK_SIZE : end]))
            num_cached += BLOCK_SIZE * (key in self._blocks)
            self._blocks.add(key)
        return num_cached

    def is_dropped(self, token_id: int) -> bool:
        if Flaw.DROPS_SPLIT_IDS not in self.flaws:
            return False
        data = self._card.tokenizer.token_bytes(token_id)
        return data.decode(errors="ignore").encode() != data

    async def generate(self, sampling: Sampling) -> AsyncGenerator[Token]:
        """Closing the generator aborts the request."""
        if Flaw.IGNORES_SEED in self.flaws:
            sampling = replace(sampling, seed=None)
        fails_at = self.tokens_before_failure if self.num_failures else None
        self.num_failures = max(self.num_failures - 1, 0)
        # Bounded, since each token holds its logits.
        tokens: asyncio.Queue[Token | None] = asyncio.Queue(8)
        task = self._start(self._run(sampling, fails_at, tokens))
        is_over = False
        try:
            while not is_over:
                token = await tokens.get()
                is_over = token is None or token.finish_reason is not None
                if token is None:
                    raise GenerationFailed("Internal server error")
                yield token
        finally:
            if not is_over and Flaw.NO_ABORT in self.flaws:
                self._start(_discard(tokens))
            else:
                task.cancel()

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _start(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    async def _run(
        self, sampling: Sampling, fails_at: int | None, tokens: asyncio.Queue[Token | None]
    ) -> None:
        async with self._places:
            self.num_running += 1
            try:
                for count, token in enumerate(draw_tokens(self.model, self._rules, sampling)):
                    await asyncio.sleep(self._token_seconds)
                    while Flaw.STALLS in self.flaws:  # noqa: ASYNC110 (another thread may end it)
                        await asyncio.sleep(_STALL_POLL_SECONDS)
                    await tokens.put(None if count == fails_at else token)
                    if count == fails_at:
                        return
            finally:
                self.num_running -= 1


async def _discard(tokens: asyncio.Queue[Token | None]) -> None:
    while (token := await tokens.get()) and not token.finish_reason:
        pass
