"""Makes Tunix 0.1.8 checkpoint with jaxckpt. Copy this file, and call `install` before a trainer is built.

    tunix_checkpoints.install()
    trainer = PeftTrainer(model, optimizer, config)

A run goes on from the steps that Orbax left in `checkpoint_root_directory`. After SIGTERM the step in
progress is saved, and the program exits with status 143.

To go back to Orbax, convert the last step, remove `install`, and make `back` the root directory:

    jaxckpt convert run/400 back/400 --format orbax
"""

import functools
import signal
from datetime import timedelta

from flax import nnx
from orbax.checkpoint import v1 as ocp
from tunix.sft import checkpoint_manager, checkpoint_options

import jaxckpt


def install(**settings):
    """`settings` go to `jaxckpt.CheckpointManager`, and win over Tunix's `checkpointing_options`."""
    checkpoint_manager.CheckpointManager = functools.partial(Checkpoints, **settings)


class Checkpoints:
    """Stands in for Tunix's `CheckpointManager`, which does nothing if it has no directory."""

    def __init__(self, root_directory=None, options=None, **settings):
        self._manager, self._listening = None, False
        self._options = options = checkpoint_options.resolve_checkpointing_defaults(options)
        if root_directory:
            self._manager = jaxckpt.CheckpointManager(root_directory, **_with_policies(settings, options))

    def save(
        self, step, model, optimizer=None, save_only_lora_params=False, force=False, custom_metadata=None
    ):
        if not (manager := self._manager):
            return False
        if not self._listening:  # Tunix has no `with` block, and may train again after `close`
            manager.__enter__()
            self._listening = True
        if not (force or manager.should_save(step)):
            return False
        items = _items(model, optimizer, save_only_lora_params)
        manager.save(step, items, metadata=custom_metadata, force=force)
        if not self._options.enable_async_checkpointing:
            manager.wait()
        if manager.preempted:  # nothing else would stop Tunix's loop
            self.close()
            raise SystemExit(128 + signal.SIGTERM)
        return True

    def maybe_restore(self, model, optimizer=None, step=None, restore_only_lora_params=False):
        if not (manager := self._manager):
            return 0, {}

        def load(optimizer):
            like = _items(model, optimizer, restore_only_lora_params)
            if step is None:
                return manager.resume(like, select=list(like))
            return manager.load(step, like, select=list(like)), step

        try:
            items, step = load(optimizer)
        except jaxckpt.MismatchError:  # Tunix allows a step with no optimizer, but not one with another
            items, step = load(None)
            if any(
                leaf.startswith("optimizer_state/") for leaf in jaxckpt.inspect(manager.path(step)).leaves
            ):
                raise
        if step is None:
            return 0, {}
        nnx.update(model, items["model_params"])
        if "optimizer_state" in items:
            nnx.update(optimizer, items["optimizer_state"])
        return step, manager.metadata(step) or {}

    def latest_step(self):
        return self._manager.latest_step() if self._manager else None

    def wait(self):
        if self._manager:
            self._manager.wait()

    def close(self):
        self._listening = False
        if self._manager:
            self._manager.close()


def _items(model, optimizer, only_lora):
    """Under Tunix's own names, so that one `resume` fits its steps and ours, and ours convert back."""
    items = {"model_params": nnx.state(model, nnx.LoRAParam) if only_lora else nnx.state(model)}
    if optimizer is not None:
        items["optimizer_state"] = nnx.state(optimizer, nnx.optimizer.OptState)
    return items


def _with_policies(settings, options):
    """Adds the policies that Tunix's configuration files can name. Any other must be restated."""
    when, keep = options.save_decision_policy, options.preservation_policy
    if "save_every" not in settings:
        if isinstance(when, ocp.training.save_decision_policies.FixedIntervalPolicy):
            settings["save_every"] = when.interval
        elif isinstance(when, ocp.training.save_decision_policies.ContinuousCheckpointingPolicy):
            seconds = when.minimum_interval_secs
            settings["save_every"] = timedelta(seconds=seconds) if seconds else "continuous"
        else:
            raise ValueError(f"Pass save_every to install, in place of {when}.")
    if not any(name.startswith("keep_") for name in settings):
        if not isinstance(keep, ocp.training.preservation_policies.LatestN):
            raise ValueError(f"Pass keep_last or another keep_ rule to install, in place of {keep}.")
        settings["keep_last"] = keep.n
    return settings
