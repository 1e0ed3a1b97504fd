"""One model's workers on this machine, as many as the autoscaler asks for."""

import logging
import socket
import time
from collections.abc import Sequence
from dataclasses import replace

from tokenmill.broker.fleet import PoolState
from tokenmill_ops.autoscaler import Demand, Policy, Scale, decide
from tokenmill_ops.supervisor.child import Child, Service

logger = logging.getLogger(__name__)

_LONGEST_LOOK_SECONDS = 1.0


class WorkerPool:
    """Each of `services` is one worker's, which so keeps its GPU and its metrics port."""

    def __init__(
        self,
        model: str,
        pool: str,
        services: Sequence[Service],
        policy: Policy,
        max_batch: int,
        stall_seconds: float,
    ) -> None:
        """`max_batch` is a guess, until a worker states its own."""
        self.model = model
        self.pool = pool
        self.policy = policy
        self.children: list[Child] = []
        """With those that are still draining."""
        self.services = services
        self.is_retired = False
        self._max_batch = max_batch
        self._scale = Scale((time.monotonic(),) * policy.min_workers)
        self._serving_pids: set[int] = set()
        self._is_forgiving = False
        self._stall_seconds = stall_seconds
        self._silent_seconds: dict[int, float] = {}  # by the pid of each worker that has served
        self._observed_at = time.monotonic()

    @property
    def active(self) -> list[Child]:
        return [child for child in self.children if not child.is_stopping]

    @property
    def num_serving(self) -> int:
        return sum(child.pid in self._serving_pids for child in self.active)

    @property
    def failing(self) -> list[Child]:
        """The workers that are being tried again, and do not serve yet."""
        return [it for it in self.active if it.has_failed and it.pid not in self._serving_pids]

    @property
    def is_starting(self) -> bool:
        """Whether it is short of its minimum, other than by workers that are tried for ever."""
        forgiven = len(self.failing) if self._is_forgiving else 0
        return self.num_serving + forgiven < self.policy.min_workers

    @property
    def spare_services(self) -> list[Service]:
        """Those that are only for scaling up, and have no worker now."""
        needed = max(self.policy.min_workers, self._scale.workers, 1)
        return [service for service in self.services[needed:] if not self._has_worker(service)]

    def give_up(self, spare: Service) -> None:
        """Lowers the maximum by one, so that another model can have that worker's GPU."""
        self.services = [service for service in self.services if service is not spare]
        self.policy = replace(self.policy, max_workers=len(self.services))

    def retire(self) -> None:
        """Drains every worker, and starts none again."""
        self.is_retired = True
        self.policy, self._scale = replace(self.policy, min_workers=0, max_workers=0), Scale()
        self.resize()

    def forgive_failures(self) -> None:
        """From now on a worker that cannot start is tried again, and does not end the fleet."""
        self._is_forgiving = True
        for child in self.children:
            child.is_proven = True

    def observe(self, state: PoolState) -> None:
        """Notes which workers serve, and decides how many there should be."""
        host, pids = socket.gethostname(), {child.pid for child in self.children}
        own = [worker for worker in state.workers if worker.host == host and worker.pid in pids]
        self._serving_pids = {worker.pid for worker in own}
        self._max_batch = max((worker.max_batch for worker in own), default=self._max_batch)
        if own:
            self.forgive_failures()
        self._replace_frozen()
        # Other machines may serve the same pool. What they run is not work for this one.
        elsewhere = sum(worker.running_jobs for worker in state.workers if worker not in own)
        demand = self._demand(state, elsewhere)
        before = self._scale.workers
        self._scale = decide(self.policy, self._scale, demand, time.monotonic())
        if self._scale.workers != before:
            message = "%s: scaling from %d to %d workers, with %d unfinished jobs"
            logger.info(message, self.model, before, self._scale.workers, demand.unfinished_jobs)

    def resize(self) -> None:
        """Adds workers, to start when they are next tended, or drains the newest."""
        # One that an admin has drained comes back only for the minimum, or for jobs.
        if num_retired := sum(child.has_retired for child in self.children):
            kept = max(self._scale.workers - num_retired, self.policy.min_workers)
            self._scale = replace(self._scale, needed_at=self._scale.needed_at[:kept])
        self.children = [child for child in self.children if not child.has_stopped]
        wanted = self._scale.workers
        for service in self.services[:wanted]:
            if len(self.active) < wanted and not self._has_worker(service):
                self.children.append(Child(service, is_proven=self._is_forgiving))
        for child in sorted(self.active, key=lambda it: self.services.index(it.service))[wanted:]:
            child.stop()

    def _has_worker(self, service: Service) -> bool:
        return any(child.service is service for child in self.children)

    def _replace_frozen(self) -> None:
        """A process that is frozen whole cannot exit by itself, as one with a hung step does."""
        now = time.monotonic()
        # Time in which the store was away says nothing about a worker.
        elapsed, self._observed_at = min(now - self._observed_at, _LONGEST_LOOK_SECONDS), now
        silent = self._silent_seconds
        self._silent_seconds = dict.fromkeys(self._serving_pids, 0.0)
        for child in self.active:
            if child.pid in silent and child.pid not in self._serving_pids:
                if (seconds := silent[child.pid] + elapsed) < self._stall_seconds:
                    self._silent_seconds[child.pid] = seconds
                else:
                    logger.warning("%s has fallen silent and is killed", child.service.name)
                    child.replace()

    def _demand(self, state: PoolState, jobs_elsewhere: int) -> Demand:
        # A job that others cannot run may be one for this pool's own workers.
        lanes = state.backlog if self.num_serving else state.lanes
        waiting = sum(lane.waiting for lane in lanes)
        unfinished = sum(lane.unfinished for lane in lanes)
        # One that keeps failing would otherwise be loading for ever, and hold the pool at its size.
        loading = sum(
            child.is_on_first_try and child.pid not in self._serving_pids for child in self.active
        )
        return Demand(
            unfinished_jobs=max(waiting, unfinished - jobs_elsewhere),
            waiting_jobs=waiting,
            oldest_waiting_seconds=max(lane.oldest_waiting_seconds for lane in lanes),
            serving_workers=self.num_serving,
            loading_workers=loading,
            max_batch=self._max_batch,
        )
