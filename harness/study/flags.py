"""The options that `bench` and `compare` add to those of `fit`, with their help."""

KINDS = ("inference", "forward_backward", "train")
DEFAULT_PRECISIONS = ("32", "16-mixed", "bf16-mixed", "16-master")
DEFAULT_MAX_REPEATS = 20
OWN_OPTIONS = {
    "bench": {
        "kind": f"Which steps to time: {', '.join(KINDS)}. By default all three.",
        "steps": "Time this many steps in each cell.",
        "seconds": "Time each cell for this long. By default 2. A long time makes a burn-in.",
        "repeats": "Run each cell this many times. By default 1.",
    },
    "compare": {
        "steps": "Train this many steps. By default as long as fit would.",
        "repeats": "Paired runs of each precision, by default 5; or auto, to go on until the verdict is firm.",
        "max_repeats": f"Where --repeats auto gives up. By default {DEFAULT_MAX_REPEATS}.",
        "metric": "The logged tag to compare. By default a test or validation accuracy, or another usual metric.",
        "goal": "max or min: which way the metric is better. By default told from its name.",
        "tolerance": "The loss in the metric that you accept, in its units. By default 0.01 of accuracy, else 1%.",
    },
}
SHARED_OPTIONS = {
    "precision": f"One or more; the first is the baseline. By default {' '.join(DEFAULT_PRECISIONS)}, "
    "or 32 alone when an option is varied.",
    "model": "One or more.",
    "batch_size": "One or more.",
    "lr": "One or more; the first is the baseline.",
    "optimizer": "One or more; the first is the baseline.",
    "vary": "An option and its values, as in --vary model.momentum 0.9 0.8. Give it again for another option.",
    "loss_scale": "For the modes that scale by default. In a config it may be a mapping from precision to scale.",
    "out": "The folder for results.json, results.csv and report.html. A study found there is continued.",
}
