"""Where a run starts from: its folder, what that holds already, and whether all its processes mean the same run."""

import logging
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from regrow.base.errors import InputError
from regrow.base.group import Group
from regrow.config.identity import differences, recipe_hash, recipe_of
from regrow.config.layout import ComputeSection
from regrow.config.schema import Config
from regrow.distributed.launch.cores import default_threads
from regrow.distributed.topology import Topology
from regrow.runs.checkpoint import Checkpoint, read_checkpoint
from regrow.runs.digests import tensor_digests, weights_sha256
from regrow.runs.folder import RunFolder
from regrow.sparse.stored import Descriptions
from regrow.tasks.recipes import Recipe, stored_config
from regrow.training.machine import describe_machine

_OTHER_RUN = "give another --out, and with it --from to go on from this run's weights"

_FINAL_SIZES = ("density", "block", "distribution", "layers", "exclude")

log = logging.getLogger("regrow")


@dataclass(frozen=True)
class Start:
    """What the writer of the folder finds there, and decides for all."""

    folder: Path
    seed: int
    compute: ComputeSection
    checkpoint: Checkpoint | None
    resumed: bool
    """The checkpoint is the run's own, and not the one given with `--from`."""
    origin: dict[str, Any] | None
    """The step and checksum of the checkpoint given with `--from`, now or when the run began."""
    result: dict[str, Any] | None
    """The result, if the run has finished already."""

    @property
    def step(self) -> int:
        return self.result["step"] if self.result else self.checkpoint.step if self.checkpoint else 0

    def without_tensors(self) -> "Start":
        """Small enough to give to every process."""
        return replace(self, checkpoint=self.checkpoint and self.checkpoint.without_tensors())

    def settle(self, config: Config, topology: Topology) -> Config:
        """The config with all that it left open filled in."""
        shape = {"replicas": topology.replicas.size, "stages": config.layout.stage_count}
        layout = config.layout.model_copy(update=shape)
        return config.model_copy(
            update={"seed": self.seed, "compute": self.compute, "layout": layout, "out": self.folder}
        )

    def record(self) -> Mapping[str, Any] | None:
        """What the run has written of its data and code, unless it starts now."""
        return self.result or (self.checkpoint.state if self.checkpoint and self.resumed else None)

    def sparse_layers(self, config: Config) -> Descriptions | None:
        """The checkpoint's sparse layers, unless a new recipe says for itself which layers are sparse."""
        if not self.checkpoint:
            return None
        ours, theirs = config.plain().get("sparsity") or {}, self.checkpoint.config.get("sparsity") or {}
        gradual = ours.get("start_density") and theirs.get("start_density")
        same_end = gradual and all(ours.get(key) == theirs.get(key) for key in _FINAL_SIZES)
        return self.checkpoint.sparse if self.resumed or same_end or not (config.sparsity or theirs) else None


def default_out(recipe: Recipe, source: Path | None) -> Path:
    """The same command comes back to the same folder, and any other recipe or starting point gets its own."""
    origin = [_origin(read_checkpoint(source, optimizer=False))["weights_sha256"]] if source else []
    return Path("runs", f"{recipe.name}-{recipe_hash(recipe.config, *origin)}")


def find_start(config: Config, folder: RunFolder, source: Path | None) -> Start:
    """Read the folder, and refuse it if it holds another run. Nothing is written."""
    result, own = folder.result(), folder.latest_checkpoint()
    plain = own.config if own else folder.stored_config()
    stored = stored_config(plain, trust_code=True) if plain else None  # it is compared, never run
    seed, compute = _seed(config, stored), _compute(config, stored if own or result else None)
    if listed := "".join(f"\n  {line}" for line in recipe_changes(stored, config)):
        raise InputError(f"{folder.path} is a run of another recipe (its own value first):{listed}\n{_OTHER_RUN}")

    if not (own or result):
        given = read_checkpoint(source) if source else None
        return Start(folder.path, seed, compute, given, False, _origin(given) if given else None, None)
    origin = (own.state if own else result or {}).get("from")
    if source and source.exists() and _origin(read_checkpoint(source, optimizer=False)) != origin:
        raise InputError(f"{folder.path} is a run that did not start from {source}; give another --out")
    if own and stored and not result:
        before = {"compute": stored.compute.model_dump(), **own.state["machine"]}
        if changed := differences(before, {"compute": compute.model_dump(), **describe_machine(compute)}):
            log.warning("the bits will differ from an unbroken run's (then against now: %s)", "; ".join(changed))
    return Start(folder.path, seed, compute, own, own is not None, origin, result)


def recipe_changes(stored: Config | None, config: Config) -> list[str]:
    """The first few settings that decide the weights, and in which `config` differs from a stored run's."""
    seeded = config.model_copy(update={"seed": _seed(config, stored)})
    return differences(recipe_of(stored), recipe_of(seeded))[:8] if stored else []


def preview_start(recipe: Recipe, source: Path | None) -> Start:
    """What `find_start` would find, without making or locking the folder."""
    folder = RunFolder(recipe.config.out or default_out(recipe, source))
    folder.refuse_if_foreign()
    return find_start(recipe.config, folder, source).without_tensors()


def shared_settings(config: Config) -> dict[str, Any]:
    """What every process must be given alike. Paths may differ from host to host."""
    sections = {"compute", "layout", "log", "eval", "checkpoint"}
    return recipe_of(config) | config.model_dump(mode="json", include=sections, exclude={"layout": {"compile_cache"}})


def warn_of_unlike_hosts(world: Group, compute: ComputeSection) -> None:
    first, *others = world.all_gather_object(describe_machine(compute))
    if changed := next(filter(None, (differences(first, other) for other in others)), None):
        log.warning("the hosts are not alike, so the bits depend on the layout (%s)", "; ".join(changed))


def _seed(config: Config, stored: Config | None) -> int:
    seeds = [config.seed, stored and stored.seed]
    return next((seed for seed in seeds if isinstance(seed, int)), secrets.randbits(31))


def _compute(config: Config, stored: Config | None) -> ComputeSection:
    """A resume keeps what was recorded, unless told otherwise. A run that saved nothing starts afresh."""
    given = config.compute.model_dump(exclude_unset=True, exclude_none=True)
    compute = (stored or config).compute.model_copy(update=given)
    return compute.model_copy(update={"threads": compute.threads or default_threads()})


def _origin(checkpoint: Checkpoint) -> dict[str, Any]:
    return {"step": checkpoint.step, "weights_sha256": weights_sha256(tensor_digests(checkpoint.model))}
