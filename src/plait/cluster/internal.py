"""What the other packages of plait use of this one. None of it is public."""

from plait.cluster._hosts.check import check_cluster
from plait.cluster._hosts.check.finding import Finding, listed
from plait.cluster._hosts.file import Cluster, read_cluster
from plait.cluster._hosts.session import HostError
from plait.cluster._hosts.setup import planner
from plait.cluster._hosts.setup.plan import Step
from plait.cluster._launching.launch import Job, Launch
from plait.cluster._launching.placement import place
from plait.cluster._launching.program import find_program

__all__ = [
    "Cluster",
    "Finding",
    "HostError",
    "Job",
    "Launch",
    "Step",
    "check_cluster",
    "find_program",
    "listed",
    "place",
    "planner",
    "read_cluster",
]
