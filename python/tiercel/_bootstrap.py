"""Loads the engine, and leaves the importing thread on the CPUs that it had.

Under OMP_PROC_BIND and its like, the OpenMP runtime binds the thread that loads it to one core.
"""

import os
from importlib import import_module

_cpus = os.sched_getaffinity(0)
version: str = import_module("tiercel._engine").version
if os.sched_getaffinity(0) != _cpus:
    os.sched_setaffinity(0, _cpus)
