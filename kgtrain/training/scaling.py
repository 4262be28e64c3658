"""How long a step takes on one card and on several, on paper. `checking/timing.py` puts that to the test."""

import math

from kgtrain.config.schema import Config
from kgtrain.devices.choosing import accelerator
from kgtrain.kg.graph import KnowledgeGraph
from kgtrain.models import Model
from kgtrain.models.tables import ENTITY
from kgtrain.training import costs
from kgtrain.training.layout import Layout
from kgtrain.training.placement import gpus_of

# To start a process for each card, and to record its graphs.
START_SECONDS = 20.0
# A recorded kernel that has next to nothing to do, and an all-to-all of that kind.
_KERNEL_SECONDS, _EXCHANGE_SECONDS = 4e-6, 20e-6
_KERNELS_PER_STEP = 14
# Bytes a second: over NVLink, over PCIe, and over PCIe through the host.
_FAST_LINK, _SLOW_LINK, _NO_LINK = 200e9, 12e9, 6e9
# A host's time to send one slot on: its own part, and that for each worker.
_SLOT_SECONDS, _SLOT_SECONDS_PER_WORKER = 60e-6, 25e-6
_MOST_STEPS_PER_SLOT = 8
# Workers miss each other's latest updates. That is harmless while they hold a small share of an epoch between them.
_MISSED_SHARE = 1 / 8


def gradient_bytes(config: Config, model: Model, graph: KnowledgeGraph) -> int:
    """The most that one step's summed gradients take, without their squares. Its distinct rows take the same."""
    layout, total = Layout.of(config, model, len(graph.entities), 2 * len(graph.relations)), 0
    for name, table in model.tables.items():
        rows, width = table.shape(len(graph.entities), len(graph.relations))
        uses = layout.relation_uses + layout.relation_candidates if table.is_of_relations else rows
        total += (
            4
            * width
            * min(rows, layout.entity_uses if name == ENTITY else layout.chunks if table.is_per_chunk else uses)
        )
    return total


def steps_per_slot(queue_depth: int) -> int:
    """With peer access. A step misses those before it in its slot, and all of the slot before."""
    return 2 ** max(0, (queue_depth + 1).bit_length() - 2)


def most_workers(config: Config, graph: KnowledgeGraph) -> int:
    """With a step of each under way, and another in its queue."""
    return int(_MISSED_SHARE * len(graph.train) / config.train.batch_size)


def _slot_seconds(workers: int) -> float:
    return _SLOT_SECONDS + _SLOT_SECONDS_PER_WORKER * workers


def peer_queue_depth(config: Config, model: Model, graph: KnowledgeGraph) -> int:
    """For slots that keep a card busy for twice the time that its host needs for one, as far as accuracy allows."""
    workers = config.parallel.workers
    wanted = 2 ** math.ceil(math.log2(2 * _slot_seconds(workers) / _device_seconds(config, model, graph)))
    return 2 * steps_per_slot(2 * int(min(wanted, _MOST_STEPS_PER_SLOT, most_workers(config, graph) / workers)) - 1) - 1


def _device_seconds(config: Config, model: Model, graph: KnowledgeGraph) -> float:
    parallel, cards = config.parallel, gpus_of(config)
    speeds = costs.Speeds.of(accelerator().card(cards[0]))
    work = config.train.batch_size * costs.example_seconds(config, model, graph, speeds)
    seconds, workers = max(work, _KERNELS_PER_STEP * _KERNEL_SECONDS), parallel.workers
    if not parallel.is_sharded:
        return seconds
    remote, tables = gradient_bytes(config, model, graph) * (workers - 1) / workers, len(model.tables)
    if not parallel.peer_access:
        return seconds + 2 * remote / _NO_LINK + tables * (2 * _EXCHANGE_SECONDS + 6 * _KERNEL_SECONDS)
    # The step waits for its rows. The updater fetches as many gradients meanwhile, with a kernel for each source.
    transfer = remote / (_FAST_LINK if accelerator().has_fast_links(cards) else _SLOW_LINK)
    return max(seconds + transfer + tables * _KERNEL_SECONDS, 2 * transfer + tables * workers * _KERNEL_SECONDS)


def training_seconds(config: Config, model: Model, graph: KnowledgeGraph, steps: int) -> float:
    """For resolved settings that keep the tables on the cards."""
    parallel, step = config.parallel, _device_seconds(config, model, graph)
    if parallel.peer_access:
        step = max(step, _slot_seconds(parallel.workers) / steps_per_slot(parallel.queue_depth))
    return steps * step / parallel.workers + START_SECONDS * parallel.is_sharded
