"""Rebuilds a job's outputs from its log, so that any engine can go on from there."""

from collections.abc import Iterable

from tokenmill.events import Event, Finished, Prefilled, Token
from tokenmill.jobs import Job
from tokenmill_worker.text.output import Output, OutputRules


class JobOutputs:
    def __init__(self, job: Job, rules: OutputRules, context_length: int) -> None:
        self.job = job
        self.prefilled: set[int] = set()
        """The prompts whose `Prefilled` is in the log."""
        self.finished_before: set[int] = set()
        """The choices that the log had finished."""
        self._rules = rules
        self._context_length = context_length
        self._replayed: dict[int, Output] = {}

    def replay(self, log: Iterable[Event]) -> list[Finished]:
        """Catches up with a log, and returns the endings that it lacks for the tokens it has."""
        for event in log:
            if isinstance(event, Prefilled):
                self.prefilled.add(event.prompt)
            elif isinstance(event, Token):
                output = self._replayed[event.choice] = self.take_output(event.choice)
                output.push(event.token_id)
            elif isinstance(event, Finished):
                self._replayed.pop(event.choice, None)
                self.finished_before.add(event.choice)
        missing = [output.finished for output in self._replayed.values() if output.finished]
        self.finished_before.update(finished.choice for finished in missing)
        return missing

    def take_output(self, index: int) -> Output:
        """A choice's output as far as the log took it."""
        if output := self._replayed.pop(index, None):
            return output
        room = self._context_length - len(self.job.prompts[index // self.job.params.n])
        return Output(self._rules, index, min(self.job.params.max_tokens, room))
