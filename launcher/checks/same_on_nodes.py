"""Refusing a job whose nodes have different copies of the code."""

import socket

import torch

from launcher.distributed.context import Context
from launcher.errors import refusal
from launcher.runs.sources import changed_files, loaded_sources


def require_same_code(recipe: object, context: Context) -> None:
    """Compares the user's files that all ranks have imported so far."""
    if context.is_one_node:
        return
    own = name_of_rank(context), str(torch.__version__), loaded_sources(type(recipe).__module__)
    (first_node, first_version, first), *others = context.gather(own)
    if other := next((f"{version} on {node}" for node, version, _ in others if version != first_version), None):
        context.note(f"torch is {first_version} on {first_node}, and {other}. Their results may differ by rounding.")
    for node, _, sources in others:
        if changed := changed_files(first, sources):
            why = f"These files differ between {first_node} and {node}: {', '.join(changed)}."
            raise refusal("the nodes have different code", why, "Copy the same files to all nodes.")


def name_of_rank(context: Context) -> str:
    return f"rank {context.rank}" if context.is_one_node else f"the node {socket.gethostname()} (rank {context.rank})"
