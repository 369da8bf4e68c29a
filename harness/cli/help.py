"""Each command's short help. Nothing slow is imported for it."""

import shutil
import textwrap

from harness.precision.modes import MODES
from harness.study.variants import OWN_OPTIONS, SHARED_OPTIONS

_MODEL = {
    "config FILE": "A YAML file or a shipped config.",
    "model NAME": "simple_cnn (default), vgg16, torchvision:NAME, timm:NAME or file.py:Class.",
    "data NAME": "synthetic (default), cifar10, a folder, a .csv table or a DataModule.",
}
_PRECISION = {"precision MODE": f"{', '.join(mode.name for mode in MODES)}. By default 32."}
_RUN = {
    "resume RUN": "The folder that fit named. Its best checkpoint is used, or else its last.",
    "ckpt_path FILE": "A checkpoint, in place of a run.",
    "model NAME": "The model, if its file has moved or the checkpoint is stock Lightning's.",
}
_DEVICE = {"batch_size N": "Per device.", "trainer.accelerator KIND": "cpu or gpu. By default a GPU if there is one."}
_AS_FIT = "It also takes the options of fit."
_WHAT = {
    "model.pretrained true": "Start from timm's or torchvision's weights.",
    "model.kwargs '{K: V}'": "Arguments for their constructors.",
    "init_from FILE": "Start from weights of your own.",
    "resume RUN": "Continue a run in its folder.",
}
_HOW = {
    "batch_size N": "Per device. By default 128.",
    "optimizer NAME": "sgd (default), adam, adamw or fused_adam.",
    "lr RATE": "The peak learning rate.",
    "model.schedule NAME": "constant (default), cosine, one_cycle or step.",
    "trainer.max_epochs N": "By default 5. Or pass --trainer.max_steps.",
    "trainer.devices N": "By default 1.",
    "compile true": "Compile the step with torch.compile.",
    "micro_batch auto": "If memory runs out. See also recompute.",
}
_IMAGES = {
    "data.image_size N": "By default the network's, or theirs up to 224.",
    "data.flip true": "Mirror half. See also random_crop and mixup.",
    "data.val_fraction X": "The share to hold out. By default 0.1.",
    "data.label_column C": "For a table. See also group_column and task.",
}
_KEEP = {
    "name TEXT": "What TensorBoard and reports call the run.",
    "monitor TAG": "Keep the best weights by a tag, such as val/acc.",
    "patience N": "Stop after N validations without a gain.",
    "ema DECAY": "Keep a moving average, such as with 0.999.",
    "test_after_fit true": "Evaluate the kept weights on the test set.",
    "print_config": "Print every option as YAML, and stop.",
}
_FIT = {"What to train": _MODEL | _WHAT, "How": _PRECISION | _HOW, "The images": _IMAGES, "What to keep": _KEEP}
_EVALUATE = {"": _RUN | {"data NAME": "Other images than the run's."} | _PRECISION | _DEVICE}
_PREDICT = {
    "exported FILE": "A .onnx or .pt2 file that export wrote, in place of a run.",
    "data PATH": "An image, a folder or a table. By default the run's test set, or else its validation set.",
    "out FILE.csv": "By default predictions.csv, in a new folder under lightning_logs.",
}
_EXPORT = {
    "out FILE": "Ends in .onnx, .pt2 (torch.export) or .safetensors. FILE.json describes it.",
    "precision MODE...": "32 (the default), 16-true, bf16-true or int8. Given several, it runs each file on the "
    "validation set, and says which to ship.",
    "tolerance LOSS": "The loss in the metric that you accept. By default 0.01 of accuracy, or 1% of an error.",
    "data PATH": "The run's images, if they have moved. fp16, int8 and the verdict need them.",
}
_CROSSVAL = {
    "data.folds K": "How many stratified folds. By default 5.",
    "data.group_column C": "Rows of a table with one value here stay in one fold.",
    "out FOLDER": "For report.html, results.json, predictions.csv and each fold's run. It continues what is there.",
}
_PROFILE = {
    "steps N": "How many batches to time. By default at least 32, and at least two seconds' worth.",
    "out FOLDER": "For report.html, results.json and trace.json. By default lightning_logs/profile_N.",
}
_DIAGNOSE = {
    "precision MODE": "The mode to give advice for. By default 16-mixed. Every half mode is tried.",
    "loss_scale SCALE": "Try the fp16 modes, and show gradients, at this scale. By default a dynamic one.",
    "steps N": "How many steps to take in each mode. By default 4.",
    "out FOLDER": "For results.json, layers.txt and histograms.png. By default lightning_logs/diagnose_N.",
}
# Each command's options under their headings, and its closing line.
HELP = {
    "fit": (_FIT, "Lightning's Trainer arguments are options too, as --trainer.NAME."),
    "validate": (_EVALUATE, ""),
    "test": (_EVALUATE, ""),
    "predict": ({"": _RUN | _PREDICT | _PRECISION | _DEVICE}, ""),
    "export": ({"": _RUN | _EXPORT}, "An image model takes uint8 [N, 3, height, width], and gives float32."),
    "bench": ({"": SHARED_OPTIONS | OWN_OPTIONS["bench"]}, _AS_FIT),
    "compare": ({"": SHARED_OPTIONS | OWN_OPTIONS["compare"]}, _AS_FIT),
    "crossval": ({"": _MODEL | _PRECISION | _CROSSVAL}, _AS_FIT),
    "profile": ({"": _MODEL | _PRECISION | _PROFILE}, _AS_FIT),
    "diagnose": ({"": _MODEL | _DIAGNOSE}, _AS_FIT),
}


def short_help(command: str, job: str) -> str:
    groups, closing = HELP[command]
    column = 4 + max(len(name) for options in groups.values() for name in options) + 2
    width = min(120, max(80, shutil.get_terminal_size((120, 0)).columns)) - 1
    lines = [f"usage: harness {command} [options]", "", job]
    for title, options in groups.items():
        lines += ["", *[f"{title}:"] * bool(title)]
        for name, text in options.items():
            indents = {"initial_indent": f"  --{name}".ljust(column), "subsequent_indent": " " * column}
            lines += textwrap.wrap(text, width, break_on_hyphens=False, **indents)  # type: ignore[arg-type]
    everything = "--help-all lists every option, with those of the --model and --data given."
    return "\n".join([*lines, "", *filter(None, (closing, everything))])
