"""The changes that would help most. Each rule gives its cause, the time at stake, and what to do."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from harness.precision.modes import find_mode
from harness.profiling.layers import UPDATE

Profile = dict[str, Any]
_SHOWN, _WORTH_SAYING, _NEGLIGIBLE = 3, 0.05, 0.01
# About what the Trainer takes to hand over a batch that is ready.
_HANDOVER_MS = 0.4
# Rough shares of the device's time that a change wins, used for ranking only.
_HALF_PRECISION_GAIN, _COMPILE_GAIN, _LAYOUT_GAIN = 0.35, 0.15, 0.1


class Change(NamedTuple):
    cause: str
    at_stake_ms: float
    text: str


def advise(profile: Profile) -> list[dict[str, str]]:
    rules = (_data, _waits, _layers, _host, _device)
    changes = sorted((change for rule in rules for change in rule(profile)), key=lambda change: -change.at_stake_ms)
    worthwhile = sum(change.at_stake_ms >= _WORTH_SAYING * profile["time"]["wall_ms"] for change in changes)
    shown = changes[: min(_SHOWN, max(2, worthwhile))]
    # A wait's cost shows only on a GPU, and grows with every other gain.
    passed_over = [change for change in changes if change.cause == "wait" and change not in shown]
    return [{"cause": change.cause, "text": change.text} for change in shown[: _SHOWN - len(passed_over)] + passed_over]


def _cost(profile: Profile, ms: float) -> str:
    return f"{ms:.3g} ms, {ms / profile['time']['wall_ms']:.0%} of a step"


def _on_gpu(profile: Profile) -> bool:
    return bool(profile["environment"]["versions"].get("cuda"))


def _data(profile: Profile) -> Iterator[Change]:
    time, workers = profile["time"], profile["loader_workers"]
    if time["data_ms"] < max(_WORTH_SAYING * time["wall_ms"], _HANDOVER_MS):
        return
    stalls = time["stalls"]
    pattern = f"stalls on one batch in {stalls['one_in']:.0f}, for {stalls['ms']:.3g} ms" if stalls else "is too slow"
    remedy = {
        None: "Prepare less for each batch, or do it in more worker processes (num_workers).",
        0: "It runs in the training process: give it workers (num_workers), with persistent_workers=True.",
    }.get(workers, f"Give it more than {workers} workers, a larger prefetch_factor, and persistent_workers=True.")
    yield Change(
        "data", time["data_ms"], f"The data loader {pattern}. Waiting takes {_cost(profile, time['data_ms'])}. {remedy}"
    )


def _waits(profile: Profile) -> Iterator[Change]:
    waits = [wait for wait in profile["waits"] if wait["per_step"] >= 0.25]
    if not waits:
        return
    own, time = [wait for wait in waits if wait["in_your_code"]], profile["time"]
    places = "; ".join(f"{Path(wait['file']).name}:{wait['line']} (`{wait['code']}`)" for wait in (own or waits)[:3])
    effect = "The host waits for the GPU" if _on_gpu(profile) else "On a GPU, the host would wait"
    remedy = "Keep values as tensors: self.log takes them, and .item() can wait for the epoch's end."
    if not own:
        remedy = "That is outside your code: look at the optimizer, the callbacks and --trainer.log_every_n_steps."
    # Until a wait is gone, the host cannot run ahead, and no other cure for its time works in full.
    at_stake = time["host_ms"]
    yield Change("wait", at_stake, f"{effect} in the step, at {places}. {remedy}")


def _layers(profile: Profile) -> Iterator[Change]:
    device_ms, layers = profile["time"]["device_ms"], profile["layers"]
    named = [layer for layer in layers if layer["kind"]]
    update = next((layer["share"] for layer in layers if layer["name"] == UPDATE), 0)
    if named:
        top, *others = named
        # The update's work is in proportion to the parameters.
        owned = top["parameters"] / max(1, sum(layer["parameters"] for layer in named))
        excess = top["share"] - (others[0]["share"] if others else 0)
        if top["share"] + owned * update > 0.3 and excess >= 0.5 * top["share"]:
            holds = f" and holds {owned:.0%} of the parameters" if owned else ""
            text = f"One layer, {top['name']} ({top['kind']}), takes {top['share']:.0%} of the device's work{holds}."
            at_stake = max((excess + owned * update) * device_ms, _WORTH_SAYING * profile["time"]["wall_ms"])
            yield Change("layer", at_stake, f"{text} Make it, or its input, smaller.")
    if update > 0.2:
        remedy = "A larger --batch_size spreads it over more samples, and a fused optimizer shortens it."
        yield Change(
            "update", 0.5 * update * device_ms, f"The update takes {update:.0%} of the device's work. {remedy}"
        )


def _host(profile: Profile) -> Iterator[Change]:
    time, environment = profile["time"], profile["environment"]
    if time["host_ms"] < _NEGLIGIBLE * time["wall_ms"]:
        return
    remedy = "Raise --batch_size, so that each call does more."
    if time["between_steps_ms"] > 0.6 * time["host_ms"]:
        remedy = "Most of it falls between steps: look at callbacks and logging, or raise --batch_size."
    elif held := _held_back(profile):
        place = f", at {held['source']}" if held["source"] else ""
        remedy = f"Let '{held['part']}' replay as a CUDA graph. What holds it back: {held['reason']}{place}."
    elif _on_gpu(profile) and not environment["cuda_graph"]:
        remedy = "Nothing was replayed as a CUDA graph: try --cuda_graph true, or raise --batch_size."
    idle = "The GPU idles while the host works" if _on_gpu(profile) else "Python and the Trainer work between operators"
    yield Change("host", 0.7 * time["host_ms"], f"{idle} for {_cost(profile, time['host_ms'])}. {remedy}")


def _held_back(profile: Profile) -> dict[str, Any] | None:
    """A network, rather than the step around it, which is only ever compiled."""
    parts = profile["replay"]["held_back"] if _on_gpu(profile) else ()
    return next((each for each in parts if each["part"] not in ("training_step", "training_loss")), None)


def _device(profile: Profile) -> Iterator[Change]:
    device_ms, environment = profile["time"]["device_ms"], profile["environment"]
    cost, on_gpu = _cost(profile, device_ms), _on_gpu(profile)
    if environment["emulated"]:
        text = "A CPU emulates half precision, more slowly than it computes in fp32. For speed, use --precision 32."
        yield Change("precision", _COMPILE_GAIN * device_ms, text)
    elif on_gpu and not find_mode(profile["precision"]).half:
        text = f"The GPU works in {profile['precision']} bits for {cost}. Try --precision 16-mixed or bf16-mixed"
        yield Change("precision", _HALF_PRECISION_GAIN * device_ms, f"{text}; `harness compare` says if that is safe.")
    if not environment["compile"] and not environment["emulated"]:
        text = f"Device work takes {cost}. Try --compile true, which merges small operations."
        yield Change("compile", _COMPILE_GAIN * device_ms, text)
    if not environment["channels_last"] and any(layer.get("convolves") for layer in profile["layers"]):
        yield Change("layout", _LAYOUT_GAIN * device_ms, "Try --channels_last true, which suits most convolutions.")
    if kinds := profile["kernel_kinds"]:
        text = f"{kinds[0]['name']} take {kinds[0]['share']:.0%} of the device's work"
        yield Change("model", 0, f"{text}. Only a smaller model or input, or a faster device, cuts that much further.")
