"""Results written out by hand."""

SEEDS = [0.70, 0.78, 0.74, 0.66]
JITTER = [0.001, -0.001, 0.002, -0.002]


def results(device="A100", model="net", goal="max", tolerance=None, **precisions):
    """Each precision is (seconds, change in accuracy, size of its noise), or the status of its first run."""
    cells = []
    for label, outcome in {"32": (10, 0, 0), **precisions}.items():
        seconds, change, noise = (5, 0, 0) if isinstance(outcome, str) else outcome
        for seed, (accuracy, jitter) in enumerate(zip(SEEDS, JITTER, strict=True)):
            figures = {
                "train_s": seconds * (1 + 10 * jitter * bool(noise)),
                "metric": accuracy + change + noise * jitter,
            }
            failed = isinstance(outcome, str) and seed == 0
            emulated = device == "cpu" and label != "32"
            cells.append(
                {
                    "cell": {
                        "model": model,
                        "batch_size": 8,
                        "kind": "train",
                        "label": label,
                        "precision": label,
                        "seed": seed,
                    },
                    "status": outcome if failed else "finished",
                    "message": "Why." if failed else None,
                    "figures": figures,
                    "metric": "test/acc",
                    "curve": [[1, 2.0], [2, 1.0 + jitter]],
                    "environment": {
                        "emulated": emulated,
                        "cuda_graph": True,
                        "compile": False,
                        "cudnn_benchmark": False,
                    }
                    | {"tf32": {"convolutions": True, "matmul": False}},
                }
            )
    return {
        "format": 1,
        "command": "compare",
        "started": "2026-01-01T00:00:00+00:00",
        "machine": {"device": device, "driver": None, "versions": {"torch": "2.11"}},
        "settings": {"options": [], "steps": 2, "seconds": None, "loss_scale": None},
        "judging": {"goal": goal, "tolerance": tolerance},
        "precisions": ["32", *precisions],
        "planned": len(cells),
        "cells": cells,
    }


def drawn(differences, speedups, sequential=True, samples=None):
    """A study with a precision for each list of differences in accuracy."""
    study = results()
    template = study["cells"][0]
    rivals = {"32": ([0.0] * len(differences[0]), 1)}
    rivals |= {f"half{at}": each for at, each in enumerate(zip(differences, speedups, strict=True))}
    study["cells"] = [
        template
        | {"cell": template["cell"] | {"label": label, "seed": seed}, "data": {"samples": {"test": samples or 10**6}}}
        | {"figures": {"train_s": 10 / speedup, "metric": 0.8 + change}}
        for label, (changes, speedup) in rivals.items()
        for seed, change in enumerate(changes)
    ]
    study["judging"]["sequential"] = sequential
    return study | {"precisions": list(rivals), "planned": len(study["cells"])}
