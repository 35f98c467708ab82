"""Train a small transformer on 8 CPU devices, saving in the background, and resume it on 2.

Run it with `make demo` or `python examples/demo.py`.
"""

import hashlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxckpt

VOCABULARY, WIDTH, LENGTH, BATCH = 256, 128, 16, 16
STEPS, SAVE_EVERY = 20, 10


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(VOCABULARY, WIDTH, name="embed")(tokens)
        attention = nn.MultiHeadAttention(num_heads=4, use_bias=False, name="attention")
        x += attention(nn.RMSNorm(name="norm1")(x), mask=nn.make_causal_mask(tokens))
        hidden = nn.gelu(nn.Dense(4 * WIDTH, name="up")(nn.RMSNorm(name="norm2")(x)))
        x += nn.Dense(WIDTH, name="down")(nn.Dropout(0.1, deterministic=False)(hidden))
        return nn.Dense(VOCABULARY, name="head")(x)


model, optimizer = Transformer(), optax.adamw(1e-3)


@jax.jit
def init():
    params = model.init(jax.random.key(0), jnp.zeros((1, LENGTH), int))["params"]
    return {"params": params, "opt": optimizer.init(params), "key": jax.random.key(1), "step": jnp.int32(0)}


def shard(state):
    """Split each weight, and its Adam moments, over a mesh of all the devices."""
    mesh = Mesh(np.reshape(jax.devices(), (-1, 2)), ("data", "model"))
    specs = {0: P(), 1: P("model"), 2: P("data", "model"), 3: P("data", None, "model")}
    return jax.tree.map(lambda x: jax.device_put(x, NamedSharding(mesh, specs[x.ndim])), state)


def train_step(state):
    """Learn to count: each token is the one before it plus one."""
    key, data_key, dropout_key = jax.random.split(state["key"], 3)
    tokens = (jax.random.randint(data_key, (BATCH, 1), 0, VOCABULARY) + jnp.arange(LENGTH + 1)) % VOCABULARY

    def loss_of(params):
        logits = model.apply({"params": params}, tokens[:, :-1], rngs={"dropout": dropout_key})
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    loss, grads = jax.value_and_grad(loss_of)(state["params"])
    updates, opt = optimizer.update(grads, state["opt"], state["params"])
    params = optax.apply_updates(state["params"], updates)
    return {"params": params, "opt": opt, "key": key, "step": state["step"] + 1}, loss


def train(state, steps, run):
    shardings = jax.tree.map(lambda x: x.sharding, state)
    donating_step = jax.jit(train_step, donate_argnums=0, out_shardings=(shardings, None))
    handles = []
    for _ in range(steps):
        state, loss = donating_step(state)
        if (step := int(state["step"])) % SAVE_EVERY == 0:
            # The next step donates `state` while this is still being written.
            handles.append(jaxckpt.save_async(run / str(step), state, metadata={"sha256": digest(state)}))
            print(f"step {step}: loss {loss:.3f}")
    for stats in [handle.wait() for handle in handles]:
        print(
            f"saved step {Path(stats.path).name}: {stats.nbytes / 2**20:.1f} MiB, {stats.engine} engine, "
            f"blocked {stats.blocked_seconds * 1000:.0f} ms of {stats.total_seconds * 1000:.0f} ms"
        )
    return state


def digest(state):
    """A hash of every bit of the state, made without jaxckpt."""
    leaves = jax.tree.leaves(state | {"key": jax.random.key_data(state["key"])})
    return hashlib.sha256(b"".join(np.array(jnp.copy(leaf)).tobytes() for leaf in leaves)).hexdigest()


def start(run):
    print(f"Training on {jax.device_count()} devices")
    train(shard(init()), STEPS, run)
    print(f"\n{jaxckpt.inspect(run / str(STEPS))}\n")


def resume(run):
    print(f"Resuming in a new process on {jax.device_count()} devices")
    path, like = run / str(STEPS), jax.eval_shape(init)
    began = time.perf_counter()
    state = jaxckpt.load(path, like)
    print(f"loaded step {state['step']} in {(time.perf_counter() - began) * 1000:.0f} ms")
    kernel = state["params"]["up"]["kernel"]
    print(f"params/up/kernel landed as {kernel.sharding.spec} on {dict(kernel.sharding.mesh.shape)}")
    if digest(state) != jaxckpt.inspect(path).metadata["sha256"]:
        sys.exit("The loaded state differs from the saved one.")
    print("the state is bit-identical")
    train(state, STEPS, run)


def main():
    with tempfile.TemporaryDirectory() as run:
        for phase, devices in (("start", 8), ("resume", 2)):
            environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
            subprocess.run([sys.executable, __file__, phase, run], env=environment, check=True)


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    else:
        {"start": start, "resume": resume}[sys.argv[1]](Path(sys.argv[2]))
