"""What the stack samples add to findings, on written records. A step is 40 + 60 ms of compute."""

import pytest

from tests.analysis.findings.synthetic import BASE_US, causes, on, only
from tests.rigs.calls import calls

MODEL = ("forward", 4, "train.py:3 in step; torch/nn/modules/linear.py:1 in Linear.forward")
ENGINE = ("backward", 6, "torch/autograd/graph.py:1 in _engine_run_backward > run_backward")
HOOK = "train.py:3 in step; torch/nn/modules/module.py:1 in inner > hook"
METRIC = "train.py:9 in step; torchmetrics/metric.py:1 in Metric.forward"


def setup(**switches):
    return {"kind": "setup", **switches}


def inspection(**fields):
    flops = dict.fromkeys(("linear_flops", "attention_flops", "recomputed_flops"), 0)
    return {"kind": "inspection", "step": 7, "operators": 9, "flops_by_dtype": {}} | flops | fields


def intervals(slot, setting, value):
    return {"intervals": {slot: {"setting": setting, "value": value}}}


@pytest.mark.parametrize(
    ("stack", "cause", "advice"),
    [
        (METRIC, "metrics", "`update`"),
        ("train.py:9 in compute_accuracy", "metrics", "once an epoch"),
        ("train.py:9 in step > print", "logging", "every so many steps"),
        (f"{HOOK}; wandb/torch.py:1 in log_stats", "hooks", "`wandb.watch`"),
        (f"{HOOK}; train.py:9 in keep_statistics", "hooks", "`keep_statistics`"),
        ("train.py:9 in step; PIL/Image.py:1 in Image.resize", "data", "`collate_fn`"),
    ],
)
def test_work_inside_forward_that_is_not_the_model(report, stack, cause, advice):
    lines = [calls(MODEL, ENGINE, ("forward", 5, stack))]
    finding = only(report({"forward": 50_000}, lines=lines))
    assert (finding["cause"], finding["speedup"]) == (cause, pytest.approx(1.5))
    assert finding["where"].startswith("train.py:") and advice in finding["advice"]


@pytest.mark.parametrize(
    "stack",
    [
        "train.py:9 in step; torchmetrics/functional/image/ssim.py:1 in ssim",
        "train.py:9 in f1_loss",
        "train.py:9 in f1; torch/nn/modules/linear.py:1 in Linear.forward",
        f"{HOOK}; train.py:9 in adapt; torch/nn/modules/linear.py:1 in Linear.forward",
        f"{HOOK}; accelerate/hooks.py:1 in pre_forward",
        f"{HOOK}; torch/nn/utils/weight_norm.py:1 in WeightNorm.__call__",
    ],
)
def test_what_may_be_a_part_of_the_model_is_no_finding(report, stack):
    assert not causes(report({"forward": 50_000}, lines=[calls(MODEL, ("forward", 5, stack))]))


def test_a_metric_or_a_hook_that_backward_ran_through_is_the_model(report):
    through = [("torchmetrics/metric.py", "forward"), ("train.py", "adapt")]
    rows = [("forward", 5, stack) for stack in (METRIC, f"{HOOK}; train.py:9 in adapt")]
    lines = [calls(MODEL, *rows)]
    assert len(causes(report({"forward": 100_000}, lines=lines))) == 2
    lines.append(inspection(differentiated=through))
    assert not causes(report({"forward": 100_000}, lines=lines))


def test_a_few_samples_prove_nothing(report):
    lines = [calls(MODEL, ("forward", 5, METRIC), samples_per_s=1)]
    assert not causes(report({"forward": 50_000}, lines=lines))


def test_on_a_device_a_metric_that_waits_for_the_kernels_is_not_blamed(report):
    lines = [calls(("forward", 0.1, "train.py:3 in step"), ("forward", 4, METRIC))]
    found = report(device_us=BASE_US, lines=lines)
    assert not causes(found) and "whether the device is kept busy" in found["not_checked"]


def test_a_switch_is_a_finding_only_when_the_run_shows_its_cost(report):
    tracing = "train.py:3 in step; torch/fx/traceback.py:1 in format_stack"
    switch = setup(anomaly_detection=True)
    cheap = report(lines=[switch, calls(MODEL, ("forward", 0.1, tracing))])
    assert not causes(cheap) and "anomaly detection" in " ".join(cheap["not_checked"])
    assert cheap["environment"]["setup"]["anomaly_detection"] is True
    dear = report({"forward": 100_000}, lines=[switch, calls(MODEL, ("forward", 10, tracing))])
    assert (only(dear)["cause"], only(dear)["speedup"]) == ("setting", pytest.approx(2))


def test_anomaly_detection_is_priced_with_its_checks_in_backward(report):
    tracing = ("forward", 10, "train.py:3 in step; torch/fx/traceback.py:1 in format_stack")
    inspected = inspection(backward_s=0.32, nan_checks_s=0.2)
    extra = {"forward": 100_000, "backward": 100_000}
    finding = only(report(extra, lines=[inspected, calls(MODEL, tracing)]))
    assert finding["speedup"] == pytest.approx(3)


def test_collections_are_a_part_of_the_finding_that_sets_them_off(report):
    lines = [calls(MODEL, ("gc/data", 2, "set.py:7 in __getitem__"))]
    finding = only(report({"data": 80_000, "gc": 20_000}, lines=lines))
    assert (finding["cause"], finding["speedup"]) == ("data", pytest.approx(2))


def test_a_collection_by_hand_is_a_finding_of_its_own_at_the_call(report):
    lines = [calls(MODEL, ("gc/data", 2, "set.py:7 in __getitem__ > gc.collect"))]
    found = report({"data": 80_000, "gc": 20_000}, lines=lines)
    assert causes(found) == [("data", []), ("gc", [])]
    assert found["findings"][1]["where"] == "set.py:7 in __getitem__"


def test_a_callback_in_steps_of_a_millisecond_is_found_and_the_frameworks_own_cost_is_not(report):
    short_us = {"forward": 400, "backward": 300, "other": 300, "data": 200}
    assert not causes(report(base=short_us, steps=3_000))
    header = intervals("callbacks/TQDMProgressBar", "refresh_rate", 1)
    extra = {"callbacks/TQDMProgressBar": 180}
    finding = only(report(extra, base=short_us, steps=3_000, header=header))
    assert finding["action"] == {"setting": "refresh_rate", "value": 20}


@pytest.mark.parametrize("setting", ["eval_steps", "val_check_interval"])
def test_validation_of_the_model_is_to_be_done_less_often(report, setting):
    extra = {"validation/model": on(1_000_000, steps=range(9, 100, 10))}
    finding = only(report(extra, header=intervals("validation", setting, 10)))
    assert finding["action"] == {"setting": setting, "value": 90}


@pytest.mark.parametrize(
    ("setting", "now", "options", "value", "said"),
    [
        ("eval_steps", 5, {}, 22, "once in this run, gains 75%"),
        ("eval_steps", 5, {"status": None}, 100, "gains 95%"),
        ("eval_steps", 5, {"status": None, "last_step": 30}, 30, "once in this run, gains 83%"),
        ("eval_steps", 12, {}, None, ""),
        ("val_check_interval", 20, {"batches": 4}, 88, "once in this run"),
        ("val_check_interval", 5, {"epoch": 10}, 10, "once an epoch, gains 50%"),
        ("check_val_every_n_epoch", 1, {"epoch": 5}, 4, "once in this run, gains 75%"),
    ],
)
def test_an_advised_interval_fits_the_run(report, setting, now, options, value, said):
    header = intervals("validation", setting, now) | {"last_step": options.get("last_step")}
    facts = {
        "batches": options.get("batches", 1),
        "starts_epoch": lambda rank, step: step % options.get("epoch", 100) == 0,
    }
    extra = {"validation/model": on(1_200_000, steps=range(4, 22, 5))}
    status = options.get("status", "finished")
    finding = only(report(extra, steps=22, header=header, facts=facts, status=status))
    assert finding["action"] == (value and {"setting": setting, "value": value})
    assert said in finding["advice"]


def test_validation_that_waits_for_data_is_priced_by_that_part(report):
    steps = range(9, 100, 10)
    extra = {"validation/data": on(800_000, steps=steps), "validation/model": on(2e5, steps=steps)}
    found = report(extra, header={"setting_names": {"num_workers": "dataloader_num_workers"}})
    assert found["validation"] == pytest.approx({"data_s": 8, "model_s": 2, "metrics_s": 0})
    assert only(found)["lost_s"] == pytest.approx(8)
    assert "`dataloader_num_workers`" in only(found)["advice"]


def test_validation_whose_model_was_not_seen_is_not_split(report):
    steps = range(9, 100, 10)
    found = report({"validation/data": on(1e4, steps=steps), "validation": on(1e6, steps=steps)})
    assert found["validation"] is None and "metrics" not in only(found)["message"]


def test_all_reduces_of_every_micro_batch_are_priced_but_for_the_last(report):
    lines = [setup(all_reduces_per_update=4)]
    finding = only(report(ranks=2, comm_us=40_000, lines=lines, facts={"batches": 4}))
    assert finding["lost_s"] == pytest.approx(3) and "no_sync" in finding["advice"]


def test_generation_is_a_finding_when_it_outweighs_training_or_has_no_cache(report):
    assert not causes(report({"generation": 50_000}))
    assert only(report({"generation": 200_000}))["lost_s"] is None
    finding = only(report({"generation": 50_000}, lines=[setup(generation_cache=False)]))
    assert finding["action"] == {"setting": "use_cache", "value": True}
