"""Chooses how a model's passes run: on one device, or on a mesh."""

from collections.abc import Mapping
from dataclasses import replace

from zenith.kernels.plain import Kernels
from zenith.kernels.quantized import Weight
from zenith.model.batch import PassLimit
from zenith.model.language_model import LanguageModel
from zenith.parallel.context import BlockwiseEngine
from zenith.parallel.engine import Engine
from zenith.parallel.mesh import Mesh
from zenith.parallel.world import World
from zenith.planning.activations import ring_block
from zenith.planning.layout import Layout
from zenith.spec.recipe import ParallelSettings


def kernels_for(settings: ParallelSettings, kernels: Kernels, world: World) -> Kernels:
    return replace(kernels, keeps_copies=False) if Layout.of(settings, world.size).shards > 1 else kernels


def engine_for(
    settings: ParallelSettings,
    model: LanguageModel,
    stored: Mapping[str, Weight],
    limit: PassLimit,
    world: World,
) -> Engine:
    """On several ranks the model is hollow, and gets its share of `stored`."""
    device = model.kernels.device
    block = ring_block(settings, device.type == "cpu", model.kernels.attention_block)
    if world.size == 1:
        return BlockwiseEngine(model, limit, block) if block else Engine(model, limit)
    from zenith.parallel.mesh_engine import MeshEngine  # FSDP and pipelining take seconds to import

    return MeshEngine(model, limit, stored, Mesh.of(settings, world, device), settings.shard, block)
