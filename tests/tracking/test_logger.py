"""What a run shows in TensorBoard."""

from tensorboard.backend.event_processing import plugin_event_accumulator
from tensorboard.backend.event_processing.event_multiplexer import EventMultiplexer
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams import metadata
from tensorboard.util.tensor_util import make_ndarray

from harness.tracking.events import EventFile
from tests.helpers import RUN, SUBJECTS, curve, events, run
from tests.run.subjects import OWN


def test_values_without_a_step_are_all_written_and_own_metrics_reach_hparams():
    run(f"fit --model {OWN}.Chatty --trainer.max_epochs 2")
    assert curve("stepless") == [(step, step % 12 // 2) for step in range(24)]
    shown = events().PluginTagToContent("hparams")
    tags = [
        info.name.tag for info in metadata.parse_experiment_plugin_data(shown[metadata.EXPERIMENT_TAG]).metric_infos
    ]
    assert tags[0] == "val_psnr" and {"sharpness", "time/data_wait_share"} <= set(tags)


def test_the_run_list_tells_runs_apart():
    line = f"fit --model {SUBJECTS}:Regression --trainer.max_steps 1"
    run(f"{line} --precision bf16-mixed")
    assert run(f"{line} --name '../lr 0.1'").summary["name"] == "../lr 0.1"
    run(f"{line} --name Checkpoints")
    run(f"validate --resume {RUN}")
    run(f"fit --resume {RUN} --trainer.max_steps 2 --precision 32")
    assert sorted(EventMultiplexer().AddRunsFromDirectory("lightning_logs").Runs()) == [
        "version_0/Regression_bf16-mixed",
        "version_1/_lr 0.1",
        "version_2/Checkpoints_",
        "version_3/Regression_bf16-mixed_validate",
    ]


def test_steps_that_a_killed_run_never_saved_are_shown_once(tmp_path):
    for resume_step, steps, value in ((None, range(8), 1), (5, range(5, 10), 2)):
        file = EventFile(tmp_path, resume_step)
        for step in steps:
            file.add_summary(Summary(value=[Summary.Value(tag="loss", simple_value=value)]), step)
        file.finish()
    shown = plugin_event_accumulator.EventAccumulator(str(tmp_path), tensor_size_guidance={"scalars": 0}).Reload()
    points = [(each.step, make_ndarray(each.tensor_proto).item()) for each in shown.Tensors("loss")]
    assert points == [(step, 1 + (step >= 5)) for step in range(10)]
