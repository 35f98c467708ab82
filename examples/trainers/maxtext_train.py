"""MaxText 0.2.7's trainer, checkpointing with jaxckpt. Copy this file, and run it with the usual arguments.

    python maxtext_train.py base.yml run_name=run ...  # for python -m maxtext.trainers.pre_train.train

A run goes on from the steps that Orbax left, with Grain's position. `checkpoint_period`,
`max_num_checkpoints_to_keep` and `enable_continuous_checkpointing` apply, and `load_parameters_path` takes a
step of either format. After SIGTERM the step in progress is saved and training stops, even without
`enable_autocheckpoint`.

To go back to Orbax, convert the last step, and run MaxText's own trainer with `run_name=back`.
`load_full_state_path` and MaxText's other programs need a converted step too.

    jaxckpt convert out/run/checkpoints/400 out/back/checkpoints/400 --format orbax
"""

import contextlib
import types

from absl import app
from flax import nnx
from maxtext.common import checkpointing, grain_utility
from maxtext.trainers.pre_train import train
from maxtext.utils import train_utils
from orbax.checkpoint import v1 as ocp

import jaxckpt

UNSUPPORTED = (
    "checkpoint_todelete_full_path",
    "checkpoint_todelete_subdir",
    "elastic_enabled",
    "enable_emergency_checkpoint",
    "enable_multi_tier_checkpointing",
    "enable_single_controller",
    "grain_use_elastic_iterator",
)
theirs = types.SimpleNamespace(**vars(checkpointing))  # as they were before `main` replaced some


class Checkpointer(ocp.training.Checkpointer):
    """The calls that MaxText makes. It asserts that it has Orbax's class, of which nothing else is used."""

    def __init__(self, manager, config):
        self.manager, self.config, self.use_async = manager, config, config.async_checkpointing
        self.data_item = {}

    @property
    def checkpoints(self):
        return [types.SimpleNamespace(step=step) for step in self.manager.steps()]

    @property
    def latest(self):
        step = self.manager.latest_step()
        return None if step is None else types.SimpleNamespace(step=step)

    def should_save(self, step):
        return self.manager.should_save(step)

    def save_checkpointables_async(self, step, items, *, force, custom_metadata):
        return self.manager.save(step, items, metadata=custom_metadata, force=True)  # MaxText has decided

    def save_checkpointables(self, step, items, **arguments):
        self.save_checkpointables_async(step, items, **arguments)
        self.wait()
        return True

    def load_checkpointables(self, step, like):
        return self.manager.load(step, like | self.data_item)

    def wait(self):
        self.manager.wait()


def data_item(iterator, expansion_factor=None):
    return jaxckpt.PerProcess(jaxckpt.Stateful(iterator.local_iterator))


def load_state(checkpointer, iterator, *arguments, **keywords):
    """MaxText looks for Grain's item as a folder, and would silently start the data anew without one."""
    if checkpointer and checkpointer.config.dataset_type == "grain" and hasattr(iterator, "local_iterator"):
        checkpointer.data_item = {"iter": data_item(iterator)}
    return theirs.load_state_if_possible(checkpointer, None, *arguments, **keywords)


def is_due(checkpointer, *arguments):
    """MaxText calls `save` only when this says so, so SIGTERM has to be noticed here."""
    requested = checkpointer.manager.preemption_requested
    return requested or theirs._should_save_checkpoint_at_step(checkpointer, *arguments)


def our_step(path):
    """`path` without the `/items` that MaxText's users add, or None if jaxckpt did not write it."""
    step = str(path).rstrip("/").removesuffix("/items")
    return step if jaxckpt.inspect(step).format == "jaxckpt" else None


def load_metadata(path):
    step = our_step(path)
    return jaxckpt.inspect(step).metadata or {} if step else theirs.load_checkpoint_metadata(path)


def load_parameters(path, like, *arguments, **keywords):
    if not (step := our_step(path)):
        return theirs.load_params_from_path(path, like, *arguments, **keywords)
    wanted = {"/".join(map(str, keys)) for keys, _ in nnx.to_flat_state(like)}

    def rename(saved):  # variables that are not Params are stored apart
        name = saved.removeprefix("items/params/params/").removeprefix("items/nnx_aux/model/")
        return name if name in wanted else None

    nnx.replace_by_pure_dict(like, jaxckpt.load(step, nnx.to_pure_dict(like), rename=rename, cast=True))
    return like


def main(argv):
    def create(config, mesh, init_state_fn):
        if not config.enable_checkpointing:
            return None
        refused = [name for name in UNSUPPORTED if getattr(config, name)]
        if refused := refused + ["expansion_factor_real_data"] * (config.expansion_factor_real_data > 0):
            raise ValueError(f"This adapter does not support {', '.join(refused)}.")
        manager = jaxckpt.CheckpointManager(
            config.checkpoint_dir,
            save_every="continuous" if config.enable_continuous_checkpointing else config.checkpoint_period,
            keep_last=config.max_num_checkpoints_to_keep,
        )
        return Checkpointer(stack.enter_context(manager), config)

    train_utils.create_checkpoint_manager = create
    grain_utility.for_save = data_item
    checkpointing.load_state_if_possible = load_state
    checkpointing.load_checkpoint_metadata = load_metadata
    checkpointing.load_params_from_path = load_parameters
    checkpointing._should_save_checkpoint_at_step = is_due
    checkpointing.reached_preemption = lambda checkpointer, step: checkpointer.manager.preempted
    with contextlib.ExitStack() as stack:
        train.main(argv)


if __name__ == "__main__":
    app.run(main)
