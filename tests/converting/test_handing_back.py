"""An Orbax run is taken over in the middle, continued, and handed back to the code that began it."""

import json
import logging

import grain
import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from orbax.checkpoint import v1

import jaxckpt
from jaxckpt import PerProcess, Stateful
from jaxckpt.cli.main import main
from tests.converting.test_to_orbax import Model, assert_same
from tests.rig import mesh_of, on, ramp
from tests.tree.test_stateful import dataset, loader

pytestmark = pytest.mark.filterwarnings("ignore:Sharding info not provided")
ADAM = optax.adam(0.1)
CONFIG = {"name": "a", "widths": [1, 2]}


def start():
    mesh = mesh_of(x=4)
    params = {"w": on(mesh, ramp(8), "x")}
    rest = {"opt": ADAM.init(params), "key": jax.random.key(0)}
    return {"params": params, **jax.device_put(rest, jax.NamedSharding(mesh, jax.P()))}


@jax.jit
def update(state, batch):
    key, noise = jax.random.split(state["key"])
    grads = {"w": state["params"]["w"] * batch + jax.random.normal(noise, (8,))}
    updates, opt = ADAM.update(grads, state["opt"])
    return {"params": optax.apply_updates(state["params"], updates), "opt": opt, "key": key}


def train(state, data):
    for _ in range(2):
        state = jax.device_put(update(state, next(data)), jax.tree.map(lambda x: x.sharding, state))
    return state


def v0_save(run, state, data):
    items = {"config": ocp.args.JsonSave(CONFIG), "data": grain.checkpoint.CheckpointSave(data)}
    items |= {"rng": ocp.args.JaxRandomKeySave(jax.random.key(5)), "array": ocp.args.ArraySave(ramp(3))}
    with ocp.CheckpointManager(run) as manager:
        manager.save(2, args=ocp.args.Composite(state=ocp.args.StandardSave(state), **items))


def v0_restore(run, data):
    items = {"config": ocp.args.JsonRestore(), "data": grain.checkpoint.CheckpointRestore(data)}
    items |= {"rng": ocp.args.JaxRandomKeyRestore(), "array": ocp.args.ArrayRestore()}
    with ocp.CheckpointManager(run) as manager:
        found = manager.restore(4, args=ocp.args.Composite(state=ocp.args.StandardRestore(start()), **items))
    assert (found.config, found.rng, found.array.tolist()) == (CONFIG, jax.random.key(5), ramp(3).tolist())
    return found.state


def v1_save(run, state, data):
    with v1.training.Checkpointer(run) as checkpointer:
        checkpointer.save_checkpointables(2, {"state": state, "data": data})


def v1_restore(run, data):
    with v1.training.Checkpointer(run) as checkpointer:
        return checkpointer.load_checkpointables(None, {"state": start(), "data": data})["state"]


@pytest.mark.parametrize(
    ("save", "restore", "others", "source", "wrap"),
    [
        (v0_save, v0_restore, ["config", "rng", "array"], dataset, PerProcess),
        (v0_save, v0_restore, ["config", "rng", "array"], loader, lambda x: x),
        (v1_save, v1_restore, [], dataset, lambda x: x),
    ],
    ids=["v0", "v0-loader", "v1"],
)
def test_the_run_ends_as_an_unbroken_one_does(tmp_path, save, restore, others, source, wrap):
    run, back, data = tmp_path / "run", tmp_path / "back", iter(source())
    save(run, state := train(start(), data), data)
    unbroken = train(train(state, data), data)

    data = iter(source())
    with jaxckpt.CheckpointManager(run) as manager:
        tree, step = manager.resume(
            {"state": start(), "data": wrap(Stateful(data)), **dict.fromkeys(others, ...)}
        )
        manager.save(step + 2, {**tree, "state": train(tree["state"], data)})
    jaxckpt.convert(run / "4", back / "4", format="orbax")

    data = iter(source())
    assert_same(train(restore(back, data), data), unbroken)


@pytest.mark.parametrize("named", [False, True])
def test_one_item_gets_its_name_back(tmp_path, named):
    run, state = tmp_path / "run", {"w": jnp.ones(2)}
    with v1.training.Checkpointer(run) as theirs:
        theirs.save(1, state)
    with jaxckpt.CheckpointManager(run) as manager:
        manager.save(2, manager.resume({"state": state} if named else state)[0])
    jaxckpt.convert(run / "2", run / "3", format="orbax")
    (run / "2").rename(tmp_path / "ours")
    with v1.training.Checkpointer(run) as theirs:
        assert_same(theirs.load(3, state), state)


def test_an_item_that_cannot_be_written_as_its_handler_did_is_refused(tmp_path):
    run = tmp_path / "run"
    v0_save(run, start(), iter(dataset()))
    jaxckpt.save(run / "3", {"state": {"w": ramp(2)}, "config": {"w": ramp(2)}})
    with pytest.raises(jaxckpt.UnsupportedTypeError, match="`config` would be a JSON item"):
        jaxckpt.convert(run / "3", tmp_path / "back/3", format="orbax")
    assert not (tmp_path / "back").exists()


def without_a_warning(caplog, run, items):
    caplog.clear()
    with v1.training.Checkpointer(run) as theirs:
        if "iter" not in items:  # of which Orbax warns here, whoever wrote it
            assert theirs.checkpointables_metadata(4).metadata.keys() == items.keys()
        found = theirs.load_checkpointables(4, items)
    assert not [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]
    return found


@pytest.mark.parametrize("before", [None, "all items", "one item"])
@pytest.mark.parametrize("trainer", ["Tunix", "MaxText"])
def test_a_trainers_items_are_recognised(tmp_path, caplog, trainer, before):
    def items(state, data, wrap=lambda data: data):
        if trainer == "MaxText":
            return {"items": state, "iter": wrap(data)}
        return {"model_params": state["params"], "optimizer_state": {"opt": state["opt"]}}

    run, data, restored = tmp_path / "run", iter(dataset()), iter(dataset())
    if before:
        with v1.training.Checkpointer(run) as theirs:
            theirs.save_checkpointables(
                1, dict([*items(start(), data).items()][: 1 + (before == "all items")])
            )
    state = train(start(), data)
    jaxckpt.save(run / "4", items(state, data, Stateful))
    jaxckpt.convert(run / "4", tmp_path / "back/4", format="orbax")
    found = without_a_warning(caplog, tmp_path / "back", items(start(), restored))
    if trainer == "MaxText":
        assert_same((found["items"], restored.get_state()), (state, data.get_state()))
    else:
        assert_same(found, items(state, data))


def test_any_items_are_written_one_at_a_time(tmp_path, caplog):
    items = {"policy": {"w": jnp.ones(2)}, "critic": {"w": jnp.zeros(3)}}
    jaxckpt.save(tmp_path / "c", items)
    (tmp_path / "back/4").mkdir(parents=True)
    for name in items:
        jaxckpt.convert(tmp_path / "c" / name, tmp_path / "back/4" / name, format="orbax")
    assert_same(without_a_warning(caplog, tmp_path / "back", items), items)
    assert_same(jaxckpt.load(tmp_path / "back/4"), items)


@pytest.mark.parametrize("source", [None, dataset, loader])
def test_diff_sees_only_real_changes_across_a_takeover(tmp_path, capsys, source):
    def items(seed, wrap):
        state = {"model": nnx.state(Model(seed)), "by": {("a", 1): jnp.ones(2)}, "step": 3, **start()}
        return {"items": state, **({"iter": wrap(iter(source()))} if source else {})}

    def theirs(item):
        return (
            ocp.args.StandardSave(item) if isinstance(item, dict) else grain.checkpoint.CheckpointSave(item)
        )

    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(1, args=ocp.args.Composite(**{k: theirs(v) for k, v in items(0, lambda x: x).items()}))
    with jaxckpt.CheckpointManager(tmp_path) as manager:
        like = items(1, Stateful)
        like["items"]["model"] = Model(1)
        manager.save(2, state := manager.resume(like)[0])
        state["items"]["model"].layers[0].bias[...] += 1
        manager.save(3, state)
    for a, b, code in [(1, 2, 0), (2, 1, 0), (1, 3, 1)]:
        assert main(["diff", str(tmp_path / str(a)), str(tmp_path / str(b)), "--json"]) == code
        assert [*json.loads(capsys.readouterr().out)["differences"]] == ["items/model/layers/0/bias"] * code


def test_the_one_file_of_an_elastic_iterator_is_read_and_written_back(tmp_path):
    with v1.training.Checkpointer(run := tmp_path / "run") as theirs:
        theirs.save_checkpointables(1, {"items": {"w": jnp.ones(2)}, "iter": iter(dataset())})
    file = (run / "1/iter/process_0-of-1.json").rename(run / "1/iter/process_0.json")
    jaxckpt.convert(run / "1", tmp_path / "ours")
    jaxckpt.convert(tmp_path / "ours", tmp_path / "back/1", format="orbax")
    assert (tmp_path / "back/1/iter/process_0.json").read_text() == file.read_text()
