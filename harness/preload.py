"""What the fork server does once, and every front end and worker would otherwise do again."""

# ruff: noqa: F401

import gc

from numba.core.registry import cpu_target

import harness.scripted
import tokenmill_api.chores.main
import tokenmill_api.main
import tokenmill_worker.attached.connection
import tokenmill_worker.engine.build
import tokenmill_worker.kernels.cpu.forward
import tokenmill_worker.kernels.cpu.sampling
import tokenmill_worker.main

# Numba fills its registries at the first call of a kernel, even of one that is cached.
cpu_target.target_context.refresh()
# A child's collector would write to every inherited object, and so copy its page.
gc.freeze()
