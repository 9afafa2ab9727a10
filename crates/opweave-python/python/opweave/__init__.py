"""Select a queue, launch a job, plan its graph and execute the plan.

`opweave.torch` trains a PyTorch model as a pipeline. Nothing else here needs torch or NumPy.
"""

from opweave._codecs import register_codec
from opweave._errors import (
    Error,
    LaunchError,
    NoJobError,
    NoQueueError,
    PeerError,
    PlanError,
    RunError,
    TaskError,
    UnavailableError,
    UsageError,
    WaitTimeout,
)
from opweave._exec import Job, join
from opweave._future import Future
from opweave._graph import Graph, Plan, Timeline
from opweave._launch import (
    JobHandle,
    Jobs,
    LogChunk,
    Status,
    attach,
    attach_all,
    dry_run,
    jobs,
    launch,
    launch_all,
    queues,
    rank,
    run,
)
from opweave._native import VERSION as __version__
from opweave._runs import Caller, InStep
from opweave._select import Dropped, Environment, InstanceType, JobQueue, Queues
from opweave._spec import JobSpec, Mount, Role

__all__ = [
    "Caller",
    "Dropped",
    "Environment",
    "Error",
    "Future",
    "Graph",
    "InStep",
    "InstanceType",
    "Job",
    "JobHandle",
    "JobQueue",
    "JobSpec",
    "Jobs",
    "LaunchError",
    "LogChunk",
    "Mount",
    "NoJobError",
    "NoQueueError",
    "PeerError",
    "Plan",
    "PlanError",
    "Queues",
    "Role",
    "RunError",
    "Status",
    "TaskError",
    "Timeline",
    "UnavailableError",
    "UsageError",
    "WaitTimeout",
    "__version__",
    "attach",
    "attach_all",
    "dry_run",
    "jobs",
    "join",
    "launch",
    "launch_all",
    "queues",
    "rank",
    "register_codec",
    "run",
]
