import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, PartitionSpec

from jaxckpt import CheckpointManager


def test_the_best_step_returns_with_its_logical_partitioning(tmp_path):
    devices = np.array(jax.devices())
    model = nn.Dense(8, kernel_init=nn.with_logical_partitioning(nn.initializers.ones, ("input", "embed")))
    variables = model.init(jax.random.key(0), jnp.ones((1, 8)))
    mesh, rules = Mesh(devices.reshape(4, 2), ("data", "model")), [("input", "data"), ("embed", "model")]
    variables = jax.device_put(
        variables, nn.logical_to_mesh_sharding(nn.get_partition_spec(variables), mesh, rules)
    )
    with CheckpointManager(tmp_path, keep_best=2, best_by="loss") as manager:
        for step, loss in enumerate([0.9, 0.4, 0.2, 0.5, 0.7]):
            manager.save(step, jax.tree.map(lambda x, s=step: x * s, variables), metrics={"loss": loss})

    manager = CheckpointManager(tmp_path, best_by="loss")
    assert manager.steps() == [1, 2, 4]
    kernel = manager.load("best")["params"]["kernel"]
    assert (type(kernel), kernel.names) == (nn.LogicallyPartitioned, ("input", "embed"))
    moved = manager.load("best", to=Mesh(devices[:2], ("x",)), rules=[("embed", "x")])
    assert moved["params"]["kernel"].value.sharding.spec == PartitionSpec(None, "x")
    part = manager.load(
        "best",
        {"encoder": {"kernel": np.zeros((8, 8), np.float32)}},
        rename={"params": "encoder"},
        partial=True,
    )
    np.testing.assert_array_equal(part["encoder"]["kernel"], np.full((8, 8), 2))


def test_an_nnx_model_optimizer_and_token_count_resume_bit_for_bit(tmp_path):
    adam = optax.adamw(0.1)

    def init():
        model = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
        return {"model": model, "optimizer": nnx.Optimizer(model, adam, wrt=nnx.Param), "tokens": 0}

    @nnx.jit
    def train_step(model, optimizer, x):
        loss, grads = nnx.value_and_grad(lambda model: (model(x) ** 2).mean())(model)
        optimizer.update(model, grads)
        return loss

    def train(directory, stop):
        with CheckpointManager(directory, save_every=2, keep_best=1, best_by="loss") as manager:
            state, last = manager.resume(nnx.eval_shape(init) | {"tokens": 0}, init=init)
            for step in range((last or 0) + 1, stop + 1):
                loss = train_step(state["model"], state["optimizer"], np.full((2, 4), step, np.float32))
                state["tokens"] += 8
                manager.save(step, state, metrics={"loss": loss})
        return [np.asarray(x).tobytes() for x in jax.tree.leaves(state)], manager.steps(), manager.best_step()

    train(tmp_path / "stopped", 3)
    assert train(tmp_path / "stopped", 6) == train(tmp_path / "straight", 6)
