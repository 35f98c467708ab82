"""The worked example, with distilgpt2's real weights."""

import runpy
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors import safe_open

from tests.needs import missing

EXAMPLE = Path(__file__).parents[2] / "examples/distilgpt2_generate.py"


def test_the_weights_land_sharded_and_the_model_continues_a_sentence():
    example = runpy.run_path(str(EXAMPLE))
    try:
        weights = hf_hub_download(example["REPO"], "model.safetensors")
    except OSError as error:
        missing("distilbert/distilgpt2", f"connect to the Hugging Face hub ({error})")
    model = example["load_model"]()
    kernel = model.h[5].mlp["c_proj"].kernel[...]
    assert {shard.data.shape for shard in kernel.addressable_shards} == {(3072 // 8, 768)}
    with safe_open(weights, "np") as file:
        assert np.array_equal(kernel, file.get_tensor("transformer.h.5.mlp.c_proj.weight"))
    text = example["generate"](model, "Monday, Tuesday, Wednesday,", 3)
    assert text == "Monday, Tuesday, Wednesday, Thursday, Friday"
