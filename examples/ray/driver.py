"""Runs a task on each node of the Ray cluster that `RAY_ADDRESS` names."""

import socket

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

ray.init()
host_name = ray.remote(lambda: socket.gethostname())
on_each = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in ray.nodes()]
hosts = ray.get([host_name.options(scheduling_strategy=each).remote() for each in on_each])
print("tasks ran on", *sorted(hosts))
