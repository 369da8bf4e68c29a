"""`fit`, `validate`, `test` and `predict`."""

from collections.abc import Sequence
from pathlib import Path

from harness.cli.closing import closing_rows, print_rows
from harness.cli.quiet import quieten
from harness.cluster import slurm
from harness.cluster.launch import end_with_launcher
from harness.config.options import Options, from_arguments, last
from harness.data.interface import data_info
from harness.notices import notice
from harness.run.folder import config_text
from harness.run.resume import find_origin
from harness.run.run import Run


def main(command: str, arguments: Sequence[str]) -> int:
    quieten()
    options = from_arguments(arguments, command)
    if last(options, "print_config"):
        origin, options = find_origin(command, options)
        print(config_text(origin.configure(command, options).document), end="")
        return 0
    end_with_launcher()
    job = slurm.job_mark(arguments) if command == "fit" and not last(options, "resume") else None
    run = Run(command, _as_requeued(options, job) if job else options, job=job)
    if run.trainer.is_global_zero and (overview := data_info(run.data).overview()):
        print_rows([("Data", overview)])
    try:
        run.execute()
    finally:
        if run.summary and run.summary["status"] != "failed" and run.trainer.is_global_zero:
            assert run.folder is not None
            print_rows([("", ""), *closing_rows(run.summary, run.folder, run.predictions)])
    return 0


def _as_requeued(options: Options, job: str) -> Options:
    """The run's own config stands for the command's options, since the files that those name may have changed."""
    whole = find_origin("fit", options)[1] if last(options, "ckpt_path") else options
    folder = slurm.earlier_run(Path(str(last(whole, "trainer.default_root_dir") or ".")).expanduser(), job)
    if folder is None:
        return options
    notice(f"SLURM job {slurm.job_id()} continues its run in {folder}.")
    return [("resume", str(folder)), *(option for option in options if option[0] == "weights_only")]
