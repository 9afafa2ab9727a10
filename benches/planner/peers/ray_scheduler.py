"""Prints the seconds that Ray Compiled Graph takes to schedule a graph file.

Ray's own functions do the work, on plain records that stand in for a cluster's actors
and tasks. Ray fails on a task with both a local and an NCCL input, so it gets only the
edges between actors; bind order implies the others.
"""

import json
import sys
import time
from types import SimpleNamespace
from typing import Any

from ray.dag import ClassMethodNode
from ray.dag import dag_node_operation as scheduler


class Actor:
    """What the scheduler asks of an actor handle: an id, and to be a dictionary key."""

    def __init__(self, name: str) -> None:
        self._actor_id = self._ray_actor_id = name.encode()


def main() -> None:
    with open(sys.argv[1], encoding="utf-8") as file:
        graph = json.load(file)
    tasks = graph["tasks"]
    index_of = {task["name"]: index for index, task in enumerate(tasks)}
    method: Any = ClassMethodNode.__new__(ClassMethodNode)
    method._is_class_method_output = False
    records: dict[int, Any] = {
        index: SimpleNamespace(dag_node=method, downstream_task_idxs={})
        for index in range(len(tasks))
    }
    receives = set()
    for index, task in enumerate(tasks):
        for source in (index_of[name] for name in task["inputs"]):
            if tasks[source]["actor"] != task["actor"]:
                records[source].downstream_task_idxs[index] = None
                receives.add(index)

    actors: dict[str, Any] = {name: Actor(name) for name in graph["actors"]}
    nodes: dict[Any, list[list[Any]]] = {actor: [] for actor in actors.values()}
    kinds = scheduler._DAGNodeOperationType
    for index, task in enumerate(tasks):
        actor = actors[task["actor"]]
        uses_nccl = {
            kinds.READ: index in receives,
            kinds.COMPUTE: False,
            kinds.WRITE: bool(records[index].downstream_task_idxs),
        }
        place = len(nodes[actor])
        nodes[actor].append(
            [
                scheduler._DAGOperationGraphNode(
                    scheduler._DAGNodeOperation(place, kind), index, actor, nccl
                )
                for kind, nccl in uses_nccl.items()
            ]
        )

    began = time.perf_counter()
    operations = scheduler._build_dag_node_operation_graph(records, nodes)
    schedule = scheduler._generate_actor_to_execution_schedule(operations)
    seconds = time.perf_counter() - began
    if sum(map(len, schedule.values())) != 3 * len(tasks):
        sys.exit("Ray left operations out")
    print(seconds)


if __name__ == "__main__":
    main()
