"""Telling what an error of torch.distributed means."""

import torch.distributed as dist

from kgtrain.errors import KgtrainError, RunError

_NETWORK_WORDS = ("gloo", "nccl", "connection", "timed out")
_LOST_PEER_WORDS = ("by peer", "closed", "broken pipe", "refused", "remote process exit", "ncclremoteerror")


class RankLostError(RunError):
    """Another rank is gone or stuck. No further message can be exchanged."""


def is_of_lost_peer(error: Exception) -> bool:
    """torch raises a plain RuntimeError for a dead peer."""
    return is_of_network(error) and any(words in str(error).lower() for words in _LOST_PEER_WORDS)


def is_of_network(error: Exception) -> bool:
    is_named = isinstance(error, dist.DistError) or any(word in str(error).lower() for word in _NETWORK_WORDS)
    return is_named and not isinstance(error, KgtrainError)


def lost_rank(rank: int, report: str) -> RankLostError:
    """For what torch reports."""
    # NCCL's first line is the same for every failure, and the cause follows "Last error:".
    summary, _, last = (part.strip() for part in report.partition("Last error:"))
    detail = " ".join([summary.partition("\n")[0].partition(". This is typically")[0], *last.splitlines()[:1]])
    if "timed out" in report.lower():
        cause = "another rank did not answer in time (parallel.stall_seconds)"
    elif any(words in report.lower() for words in _LOST_PEER_WORDS):
        cause = "another rank has died or failed"
    else:
        cause = "it cannot talk to the others. Check the room in /dev/shm, and the network interfaces"
    return RankLostError(
        f"rank {rank} stops, because {cause}. The run is not finished, and continues from its last checkpoint "
        f"with --resume or torchrun's --max-restarts. The exchange reports: {detail}"
    )
