"""The entry point: a table of commands, and errors turned into a message and an exit status."""

import gc
import io
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module

import harness
from harness.cli.help import HELP, short_help
from harness.cluster.launch import is_first_process, requeue
from harness.cluster.signals import StopRequest, Warned, slurm_warning
from harness.config.options import shipped_configs
from harness.config.suggestions import COMMAND_FOR
from harness.errors import Diverged, HarnessError, InputError, Interrupted, unknown
from harness.files import DISK_FULL, WriteError, cache_folder
from harness.internals.patching import collection_paused
from harness.precision.modes import MODES
from harness.progress import ForgivingStderr
from harness.tracking.quiet import quieten

# Each command's module, imported only when it runs, and its job.
COMMANDS = {
    "fit": ("train", "Train a model."),
    "validate": ("train", "Evaluate a checkpoint on the validation set."),
    "test": ("train", "Evaluate a checkpoint on the test set."),
    "predict": ("predict", "Save the predictions of a run or an exported model."),
    "export": ("export", "Save a trained model for deployment, and say in which precision to ship it."),
    "crossval": ("crossval", "Train and score a model on each fold of a folder or a table."),
    "bench": ("study", "Measure a step's speed, memory and energy in each precision."),
    "compare": ("study", "Train repeatedly in each precision, and say which to use."),
    "profile": ("profile", "Show where a step's time goes, and what to change."),
    "report": ("study", "Make one page from saved results or run folders."),
    "diagnose": ("diagnose", "Show where half precision overflows or underflows in a model."),
}


def overview() -> str:
    commands = "\n".join(f"  {name:<10}{job}" for name, (_, job) in COMMANDS.items())
    modes = "\n".join(f"  {mode.name:<13}{mode.description}" for mode in MODES)
    return (
        "usage: harness COMMAND [--config NAME_OR_FILE] [options]\n\n"
        f"commands:\n{commands}\n\n--precision:\n{modes}\n\n"
        f"shipped configs:\n  {', '.join(shipped_configs())}\n\n"
        "Start with `harness fit --precision 16-mixed`. `harness COMMAND --help` lists a command's options."
    )


def main(arguments: Sequence[str] | None = None) -> int:
    command, *rest = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a finished run must not fail over a character
    if command in ("-h", "--help", "--version"):
        print(harness.__version__ if command == "--version" else overview())
        return 0
    if command in HELP and {"-h", "--help", "--help-all", "--help_all"} & set(rest):
        short = {"-h", "--help"} & set(rest)
        if short or command != "fit":
            print(short_help(command, COMMANDS[command][1]), end="\n" if short else "\n\n")
        if short:
            return 0
        command, rest = "fit", ["--help" if each.startswith("--help") else each for each in rest]
    # Set before torch is imported and chooses the temporary folder, which does not outlive a reboot.
    with suppress(OSError):
        (compiled := cache_folder() / "compiled").mkdir(parents=True, exist_ok=True)
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(compiled))
    stop = StopRequest(slurm_warning())
    try:
        with stop.as_errors(), stop.listening():
            if command.lower() in COMMAND_FOR:
                raise InputError(f"Unknown command '{command}'. Did you mean `harness {COMMAND_FOR[command.lower()]}`?")
            if command not in COMMANDS:
                raise unknown("command", command, COMMANDS)
            # What is imported stays for good, and searching it for garbage takes a fifth of the start-up.
            with collection_paused():
                module = import_module(f"harness.cli.{COMMANDS[command][0]}")
                if arguments is None:  # a caller's objects must stay collectable
                    gc.freeze()
            quieten()
            return module.main(command, rest)
    except HarnessError as error:
        # All ranks stop together on these. Any status but 0 would have the launcher kill the rank that writes.
        if isinstance(error, Diverged | Interrupted) and not is_first_process():
            return 0
        print(error if isinstance(error, Interrupted) else f"Error: {error}", file=ForgivingStderr())
        if isinstance(error, Warned):
            print(requeue(), file=ForgivingStderr())
        return error.exit_status
    except OSError as error:
        if error.errno not in DISK_FULL:
            raise
        print(f"Error: {WriteError.of(error.filename or 'a file', error)}", file=ForgivingStderr())
        return 1
