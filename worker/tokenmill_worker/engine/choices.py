"""How far a job has come: what its log already holds, and which of its choices start next."""

from collections import deque
from dataclasses import dataclass

from tokenmill.events import Logprobs
from tokenmill.jobs import Job
from tokenmill_worker.sampling.interface import Slot
from tokenmill_worker.scheduling.sequence import Group, Sequence
from tokenmill_worker.speculation.propose import NgramProposer
from tokenmill_worker.text.output import Output, OutputRules
from tokenmill_worker.text.replay import JobOutputs


@dataclass(slots=True, eq=False)
class Choice:
    """A choice that has started and has not finished."""

    progress: "Progress"
    index: int
    output: Output
    sequence: Sequence
    slot: Slot
    leads: bool
    """It is reading its prompt, and the prompt's other choices wait for that."""
    prompt_logprobs: list[Logprobs] | None
    proposer: NgramProposer | None
    closed: bool = False


class Progress(JobOutputs):
    """Starts choices a window at a time, so a job costs no more than a batch of them.

    One choice of each prompt leads. The others follow once the prompt is in the prefix cache.
    """

    def __init__(
        self, job: Job, group: Group, rules: OutputRules, *, context_length: int, window: int
    ) -> None:
        super().__init__(job, rules, context_length)
        self.group = group
        self.started: dict[int, Choice] = {}
        self._window = window
        self._next_prompt = 0
        self._followers: dict[int, list[int]] = {}  # by the index of the choice that they wait for
        self._num_followers = 0
        self._startable: deque[int] = deque()

    @property
    def num_tokens_to_start(self) -> int:
        """The KV cache that its first choice is waiting for. 0 once any of them runs."""
        if self.group.num_running or not self.started:
            return 0
        return len(next(iter(self.started.values())).sequence.token_ids)

    def next_choice(self) -> tuple[int, bool] | None:
        """The index of a choice to start now, and whether it leads."""
        if self._startable:
            return (self._startable.popleft(), False) if len(self.started) < self._window else None
        n = self.job.params.n
        while self._next_prompt < len(self.job.prompts):
            if len(self.started) + self._num_followers >= self._window:
                break
            indexes = range(self._next_prompt * n, (self._next_prompt + 1) * n)
            self._next_prompt += 1
            if unfinished := [index for index in indexes if index not in self.finished_before]:
                self._followers[unfinished[0]] = unfinished[1:]
                self._num_followers += len(unfinished) - 1
                return unfinished[0], True
        return None

    def release_followers(self, leader: int) -> None:
        followers = self._followers.pop(leader)
        self._num_followers -= len(followers)
        self._startable.extend(followers)
