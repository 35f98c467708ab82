"""Trains a tiny MaxText model on two devices, from a Grain dataset of random tokens."""

from job import begin_step, orders, record  # isort: skip

from pathlib import Path

import maxtext
import numpy as np
from absl import app
from array_record.python.array_record_module import ArrayRecordWriter
from maxtext.common import checkpointing
from maxtext.input_pipeline.protos import example_pb2
from maxtext.trainers.pre_train import train

PACKAGE, RUN = Path(maxtext.__file__).parent, Path(orders["run"]).parent
DATA = RUN.parent / "tokens.array_record"
OFFLINE = f"""
    hardware=cpu skip_jax_distributed_system=true enable_wandb=false enable_tensorboard=false
    save_config_to_gcs=false enable_goodput_recording=false monitor_goodput=false managed_mldiagnostics=false
    enable_checkpoint_cloud_logger=false use_vertex_tensorboard=false gcs_metrics=false
    report_heartbeat_metric_for_gcp_monitoring=false report_performance_metric_for_gcp_monitoring=false
    tokenizer_type=sentencepiece tokenizer_path={PACKAGE}/assets/tokenizers/tokenizer.llama2
"""
TINY = f"""
    base_emb_dim=16 base_mlp_dim=16 base_num_decoder_layers=1 base_num_query_heads=2 base_num_kv_heads=2
    head_dim=8 vocab_size=64 max_target_length=8 max_prefill_predict_length=4 dtype=float32 remat_policy=none
    learning_rate=0.01 learning_rate_schedule_steps=20 steps={orders["last"] + 1}
    dataset_type=grain grain_train_files={DATA} tokenize_train_data=false packing=false grain_worker_count=0
    base_output_directory={RUN.parent} run_name={RUN.name}
    enable_checkpointing=true checkpoint_period=3 max_num_checkpoints_to_keep=2
"""

if not DATA.exists():
    writer = ArrayRecordWriter(str(DATA), "group_size:1")
    for tokens in np.random.default_rng(0).integers(3, 64, size=(64, 8)):
        example = example_pb2.Example()
        example.features.feature["text"].int64_list.value.extend(tokens)
        writer.write(example.SerializeToString())
    writer.close()

iteration = train.training_loop_iteration


def watched_iteration(on_devices, variables, *arguments, **keywords):
    if orders.get("start_from"):
        assert checkpointing.load_checkpoint_metadata(orders["start_from"]) == {"scan_layers": True}
        record(on_devices["state"]["model"])
        raise SystemExit
    if orders.get("signal_at") == variables["step"]:
        checkpointing.wait_until_finished(variables["checkpoint_manager"])
    begin_step(variables["step"])
    metrics = iteration(on_devices, variables, *arguments, **keywords)
    if variables["step"] == orders["last"]:
        record(on_devices["state"])
    return metrics


train.training_loop_iteration = watched_iteration
main = train.main
if orders["adapter"]:
    from maxtext_train import main
config = PACKAGE / "configs/decoupled_base_test.yml"
app.run(main, ["train", str(config), *OFFLINE.split(), *TINY.split(), *orders.get("settings", [])])
