"""Trains Tunix's toy transformer on two devices. With no logging options, Tunix starts no metrics backend."""

from job import begin_step, orders, record  # isort: skip

import jax
import numpy as np
import optax
from flax import nnx
from tunix.sft import checkpoint_options, peft_trainer
from tunix.tests import test_common

if orders["adapter"]:
    import tunix_checkpoints

    tunix_checkpoints.install()


class Trainer(peft_trainer.PeftTrainer):
    def _prepare_inputs(self, batch):
        if orders.get("signal_at") == self.train_steps + 1:  # so that the test knows which step is latest
            self.checkpoint_manager.wait()
        begin_step(self.train_steps + 1)
        return super()._prepare_inputs(batch)

    def custom_checkpoint_metadata(self):
        return {"seen": self.train_steps}


def inputs(batch):
    positions, causal = np.tile(np.arange(8), (2, 1)), np.tril(np.ones((2, 8, 8), bool))
    return {"input_tokens": batch, "input_mask": batch >= 0, "positions": positions, "attention_mask": causal}


config = peft_trainer.TrainingConfig(
    eval_every_n_steps=100,
    max_steps=orders["last"],
    checkpoint_root_directory=orders["run"],
    checkpointing_options=checkpoint_options.checkpointing_options_from_dict(
        orders.get("policies", {"save_interval_steps": 3, "max_to_keep": 2})
    ),
)
with jax.sharding.Mesh(np.array(jax.devices()).reshape(2, 1), ("fsdp", "tp")) as mesh:
    model = test_common.ToyTransformer(test_common.ModelConfig(num_layers=1), rngs=nnx.Rngs(0))
    state = nnx.state(model)
    nnx.update(model, jax.device_put(state, nnx.get_named_sharding(state, mesh)))
    if orders.get("lora"):
        model = test_common.get_lora_model(model, mesh=mesh)
    optimizer = getattr(optax, orders.get("optimizer", "adamw"))(1e-2)
    trainer = Trainer(model, optimizer, config).with_gen_model_input_fn(inputs)
    if orders.get("only_weights"):  # as Tunix's agentic learner saves its step 0
        nnx.update(model, jax.tree.map(lambda weight: 2 * weight, nnx.state(model, nnx.Param)))
        trainer.checkpoint_manager.save(0, model, force=True)
        raise SystemExit(trainer.checkpoint_manager.close())
    if trainer.train_steps and trainer.train_steps % 3 == 0:  # Tunix gives a last step no metadata
        assert trainer._restored_custom_metadata == {"seen": trainer.train_steps}
    trainer.train(list(np.random.default_rng(0).integers(256, size=(20, 2, 8), dtype=np.int32)))
    record([nnx.state(model), nnx.state(trainer.optimizer)])
