"""Carries events to the store and claims back from it, while the engine computes its next step."""

import asyncio
import logging
import math
import random
import time
from collections.abc import Callable, Coroutine
from typing import Any

from tokenmill.broker.consumer import Consumer, ExchangeResult, Room, Survey, Write
from tokenmill.broker.fleet import WorkerReport
from tokenmill.broker.subscriber import Listener
from tokenmill.events import Pooled, Prefilled
from tokenmill_worker.serving.claim_order import ClaimOrder, ShardDemand
from tokenmill_worker.serving.compute_thread import EngineLoop, StepEvents
from tokenmill_worker.serving.held_jobs import HeldJobs
from tokenmill_worker.serving.observer import Observer
from tokenmill_worker.serving.pacing import Urgency
from tokenmill_worker.serving.room import no_room
from tokenmill_worker.serving.shard_exchange import Departure, ShardExchange

logger = logging.getLogger(__name__)

_LONGEST_HEARTBEAT_SECONDS = 1.0
# In a step this long a worker claims nothing: it may be hung, and a job is better off waiting.
_LONG_STEP_SECONDS = 1.0
# A job in another shard makes a worker look this much fuller, so that its jobs gather in one.
_PLACES_A_JOB_ELSEWHERE = 0.25
# Less than a place, so it only decides between workers that are equally full.
_MOST_JITTER = 0.1
_MOST_EMPTY_SHARE = 1 / 32


class Exchanger:
    """Lives on an event loop of its own thread, and has the worker in every shard of its model."""

    def __init__(
        self,
        consumer: Consumer,
        engine_loop: EngineLoop,
        *,
        lease_seconds: float,
        report: Callable[[int], WorkerReport],
        observer: Observer,
        finish_seconds: float = 0.0,
        listen: Callable[[Consumer, Listener], Coroutine[Any, Any, None]] | None = None,
    ) -> None:
        """`report` is given the number of jobs held. `listen` delivers a shard's wake channel."""
        self.heartbeat_seconds = min(lease_seconds / 4, _LONGEST_HEARTBEAT_SECONDS)
        self.held_jobs = HeldJobs(consumer, engine_loop, observer, self._on_change)
        self.departure = Departure(finish_seconds)
        self.is_dismissed = False
        self._engine_loop = engine_loop
        self._report = report
        self._observer = observer
        self._listen = listen
        self._order = ClaimOrder()
        self._shards: dict[str, ShardExchange] = {}
        self._first = self._add_shard(consumer)
        self._tasks = asyncio.TaskGroup()
        self._handed_back: list[int | None] = []
        self._next_upkeep = -math.inf

    @property
    def sickness(self) -> str | None:
        """Why `run` has returned, if it was not asked to."""
        return self.held_jobs.health.sickness

    def on_step(self, events: StepEvents) -> None:
        self.held_jobs.record(events)
        self._observer.on_step(events)
        if len(self._shards) > 1:
            self._count_served(events)
        self.review()

    def on_wake(self, shard: str, *, may_wait: bool) -> None:
        demand = self._order.demands[shard]
        demand.may_wait = may_wait and (demand.may_wait or not demand.is_woken)
        demand.is_woken = True
        self._forget_misfits()  # the job that stands in the way may have gone since

    def leave(self, *, at_once: bool = False) -> None:
        """Makes `run` write what it has, hand its jobs back and return.

        Unless `at_once`, it first finishes those that the others cannot continue for their weights.
        """
        self.departure.is_asked_for = True
        self.departure.is_hurried |= at_once
        for shard in self._shards.values():
            shard.schedule([Urgency.NOW])

    def on_engine_lost(self) -> None:
        """Leaves at once. Its jobs fare as if the worker had died, since one may be the cause."""
        self.departure.is_lost = True
        self.leave(at_once=True)

    async def run(self) -> None:
        async with self._tasks:
            self._tasks.create_task(self._run_in(self._first))
        if None in self._handed_back:
            logger.warning("could not hand jobs back; they move on when their leases run out")
        else:
            count = sum(filter(None, self._handed_back))
            logger.info("left the fleet and handed back %d jobs", count)

    def review(self) -> None:
        """Tells each shard when its next exchange is due."""
        now, urgencies = time.monotonic(), self.held_jobs.urgencies()
        wanted = self._next_shard(now)
        is_stale = not wanted and any(each.is_said_to_be_full for each in self._shards.values())
        room = self._room() if wanted or is_stale else no_room()
        for name, shard in self._shards.items():
            demand = self._order.demands[name]
            wants_claim = (name == wanted and demand.may_fit(room)) or self._answers_wake(
                name, wanted
            )
            has_room_to_tell = is_stale and shard.is_said_to_be_full and room[-1].sequences > 0
            if wants_claim and self._may_put_off(demand, room):
                urgencies.add((name, Urgency.NEXT))
                wants_claim = False
            is_due = wants_claim or has_room_to_tell
            if self.sickness and not shard.is_draining:
                urgencies.add((name, Urgency.NOW))
            shard.schedule(
                (urgency for urgency in Urgency if (name, urgency) in urgencies),
                max(now + self._order.busy_seconds(now), shard.soon) if is_due else math.inf,
            )

    async def exchange(
        self, shard: ShardExchange, writes: list[Write], *, is_heartbeat: bool
    ) -> ExchangeResult:
        """It claims too, if this is the shard whose turn it is."""
        now, name, held = time.monotonic(), shard.name, self.held_jobs
        demand, is_free = self._order.demands[name], not self._order.busy_seconds(now)
        wanted = self._next_shard(now)
        may_claim = is_free and not shard.is_away and wanted in (None, name)
        was_woken = is_free and self._answers_wake(name, wanted)
        demand.is_woken &= not was_woken
        self._order.begin(name, now, may_claim=may_claim)
        num_jobs, room = held.num_jobs_by_shard(), self._room()
        elsewhere = num_jobs.total() - num_jobs[name]
        try:
            reply = await shard.consumer.exchange(
                writes,
                room,
                report=self._report(held.num_running) if is_heartbeat else None,
                reconcile=is_heartbeat,
                draining=shard.is_draining,
                finishing=shard.is_finishing,
                may_claim=may_claim,
                peeks=True,
                was_woken=was_woken,
                passed_over_by=demand.passed_over_by,
                reluctance=elsewhere * _PLACES_A_JOB_ELSEWHERE + random.uniform(0, _MOST_JITTER),
            )
        finally:
            self._order.end(name)
        demand.waiting = reply.waiting
        if reply.claims:
            self._order.note_claims(name, [each.priority for each in reply.claims], room, now)
        if may_claim:
            demand.too_little = room if reply.waiting and not reply.claims else None
        shard.is_said_to_be_full = reply.is_full
        held.apply(writes, reply)
        if reply.survey:
            self._on_heartbeat(reply.survey)
        return reply

    def _count_served(self, events: StepEvents) -> None:
        for lease, event in events:
            match event:
                case Prefilled(prompt=index) | Pooled(choice=index):
                    tokens = len(lease.job.prompts[index])
                case _:
                    tokens = 1
            self._order.served[lease.job.tenant] += tokens

    def _may_put_off(self, demand: ShardDemand, room: list[Room]) -> bool:
        """Whether a claim can go with the next exchange. A backlog leaves few places empty."""
        if not demand.waiting:
            return demand.may_wait
        is_nearly_full = room[-1].sequences < self.held_jobs.num_running * _MOST_EMPTY_SHARE
        is_urgent = not demand.waiting.priority or (demand.is_woken and not demand.may_wait)
        return is_nearly_full and room[-1].sequences > 0 and not is_urgent

    def _answers_wake(self, shard: str, wanted: str | None) -> bool:
        """Behind a shard that was only woken too, it waits for its turn. Behind a backlog it does
        not, so that the store can wake another worker."""
        demands = self._order.demands
        has_turn = wanted is None or wanted == shard or bool(demands[wanted].waiting)
        return demands[shard].is_woken and has_turn

    def _on_heartbeat(self, survey: Survey) -> None:
        self._order.num_workers = survey.workers
        if survey.is_dismissed and not self.is_dismissed:
            logger.info("an admin has asked this worker to leave")
            self.is_dismissed = True
            self.leave()
        for name in survey.shards:
            if name not in self._shards and not self.departure.is_asked_for:
                shard = self._add_shard(self._first.consumer.in_shard(name))
                self._tasks.create_task(self._run_in(shard))
        if (now := time.monotonic()) >= self._next_upkeep:
            self._next_upkeep = now + 0.9 * self.heartbeat_seconds
            self._order.fade()
            self.held_jobs.shed_overgrown()
            self.held_jobs.health.probe_if_in_doubt()

    def _add_shard(self, consumer: Consumer) -> ShardExchange:
        self._order.demands[consumer.shard] = ShardDemand()
        shard = self._shards[consumer.shard] = ShardExchange(consumer, self)
        return shard

    async def _run_in(self, shard: ShardExchange) -> None:
        listening = self._listen and self._tasks.create_task(self._listen(shard.consumer, shard))
        self._handed_back.append(await shard.run())
        if listening:
            listening.cancel()

    def _next_shard(self, now: float) -> str | None:
        for name, shard in self._shards.items():
            if shard.is_away or shard.has_left:
                self._order.demands[name].forget()
        return self._order.next_shard(self.held_jobs.num_jobs_by_shard, now)

    def _room(self) -> list[Room]:
        is_stuck = self._engine_loop.busy_seconds > _LONG_STEP_SECONDS
        return no_room() if is_stuck else self.held_jobs.room()

    def _on_change(self) -> None:
        self._forget_misfits()
        self.review()

    def _forget_misfits(self) -> None:
        for demand in self._order.demands.values():
            demand.too_little = None
