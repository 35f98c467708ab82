"""What the two trainers' jobs share. Each runs in its trainer's environment, with a JSON object of orders."""

import json
import os
import sys
import traceback
from pathlib import Path

orders = json.loads(sys.argv[1])


def _stay_offline(event, arguments):
    """The settings turn every look-up off. This ends a job that tries one anyway, before it is sent."""
    if event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.connect", "socket.sendto"):
        traceback.print_stack()
        print("The job reached for the network:", event, arguments, file=sys.stderr, flush=True)
        os._exit(99)


sys.addaudithook(_stay_offline)


def begin_step(number):
    with Path(orders["steps_file"]).open("a") as file:
        print(number, file=file)
    if number == orders.get("signal_at"):
        os.kill(os.getpid(), orders["signal"])


def record(state):
    """Writes the final state without either checkpointer."""
    import jax
    import numpy as np

    def bits(x):
        x = jax.random.key_data(x) if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key) else x
        return [str(x.dtype), x.shape, np.asarray(x).tobytes().hex()]

    leaves = {jax.tree_util.keystr(path): bits(x) for path, x in jax.tree.leaves_with_path(state)}
    Path(orders["state_file"]).write_text(json.dumps(leaves))
