"""Why the device idles, on traces whose every microsecond is known."""

import io
import json
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from perfkit.analysis.summary import summarise
from perfkit.analysis.traces import analyze_traces, model
from perfkit.analysis.traces.closures import CLOSURE
from perfkit.core.text import plain_console
from perfkit.render.page.trace_tables import trace_tables
from perfkit.render.page.traces import summarise_traces
from perfkit.render.traces import print_traces
from perfkit.runs.reader import read_run
from tests.rigs.records import write_run

FETCH = "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__"
OPTIMIZER = "Optimizer.step#AdamW.step"
AUTOGRAD = "autograd::engine::evaluate_function: MmBackward0"


def event(category, name, start, end, tid=1, **args):
    times = {"ts": start, "dur": end - start}
    return {"ph": "X", "cat": category, "name": name, "pid": 1, "tid": tid, **times, "args": args}


def named(name, start, end, tid=1):
    return event("user_annotation", name, start, end, tid)


def operator(name, start, end, tid=1, shapes=None):
    return event("cpu_op", name, start, end, tid, **{"Input Dims": shapes})


def frame(name, start, end):
    return event("python_function", name, start, end)


def kernel(launched, start, end, tid=1, name="gemm"):
    """Its launch takes the microsecond before `launched`."""
    return [
        event("cuda_runtime", "cudaLaunchKernel", launched - 1, launched, tid, correlation=start),
        event("kernel", name, start, end, 7, correlation=start),
    ]


STEP = named("ProfilerStep#1", 0, 1000)


def write(path, events, rank=0):
    path.write_text(json.dumps({"distributedInfo": {"rank": rank}, "traceEvents": events}))
    return path


@pytest.fixture
def analyze(tmp_path):
    return lambda *events: analyze_traces(write(tmp_path / "t.json", events))["ranks"][0]


def idle_us(rank):
    return {row["cause"]: row["us"] for row in rank["device_idle"]["causes"]}


def self_us(rows):
    return {row["name"]: row["self_us"] for row in rows}


def screen(ranks, **options):
    file = io.StringIO()
    print_traces({"ranks": ranks, "notes": [], "skipped": []}, plain_console(file), **options)
    return " ".join(file.getvalue().split())


def page(rank):
    return {table.headings[0]: table.rows for table in trace_tables(rank)}


@pytest.mark.parametrize(
    "fetch",
    [named(FETCH, 0, 700), named("data", 0, 700), operator(FETCH, 0, 700)],
    ids=["torch's range", "perfkit's phase", "before torch 1.13"],
)
def test_a_loader_that_starves_the_device_is_in_the_terminal_and_on_the_page(analyze, fetch):
    work = operator("aten::mm", 700, 720), *kernel(710, 710, 1000)
    rank = analyze(STEP, fetch, operator("aten::stack", 100, 600), *work)
    assert idle_us(rank) == {"loader": 700, "operator": 10}
    assert "idle for 71%" in screen([rank])
    assert "For 99% of the idle time, the host was fetching a batch" in screen([rank])
    assert page(rank)["device idle, while"][0][::3] == ["host fetching a batch", "70%"]


def test_a_slow_fetch_behind_a_busy_device_is_not_blamed(analyze):
    rank = analyze(STEP, operator("aten::mm", 0, 20), *kernel(10, 10, 1000), named(FETCH, 20, 990))
    assert idle_us(rank) == {"operator": 10}
    assert rank["verdict"] == [
        "The device had work nearly all the time: it was idle for 1% of 1.00 ms."
    ]


def test_a_loader_is_named_though_another_cause_is_larger(analyze):
    fetch = named(FETCH.replace("MultiProcessing", "SingleProcess"), 0, 200)
    for device in (kernel(900, 900, 1000), []):
        rank = analyze(STEP, fetch, operator("aten::mm", 200, 900), *device)
        assert "running or launching" in rank["verdict"][1]
        assert "The loader has no workers" in rank["verdict"][2]


def test_a_gap_after_the_launch_is_not_the_hosts(analyze):
    rank = analyze(STEP, operator("aten::mm", 0, 20), *kernel(10, 800, 1000), named(FETCH, 20, 990))
    assert idle_us(rank) == {"queued": 790, "operator": 10}
    assert "fetching" not in " ".join(rank["verdict"])


@pytest.mark.parametrize(("names", "advised"), [("abcd", True), ("aaab", False)])
def test_larger_operators_are_advised_only_if_no_single_one_is_slow(analyze, names, advised):
    operators = [operator(f"aten::{name}", 250 * i, 250 * (i + 1)) for i, name in enumerate(names)]
    rank = analyze(STEP, *operators, *kernel(990, 990, 1000))
    assert ("torch.compile" in rank["verdict"][1]) is advised


def test_a_sync_is_named_with_the_function_that_asked_for_it(analyze):
    rank = analyze(
        STEP,
        *kernel(10, 10, 600),
        frame("/home/me/train.py(12): log_loss", 15, 605),
        frame("torch/_tensor.py(1000): __format__", 18, 602),
        operator("aten::_local_scalar_dense", 20, 600),
        event("cuda_runtime", "cudaStreamSynchronize", 20, 600),
    )
    (sentence,) = [words for words in rank["verdict"] if "waited 0.58 ms" in words]
    assert "100% in aten::_local_scalar_dense, 100% under train.py:12 in log_loss" in sentence


def test_without_operators_the_host_is_not_said_to_be_in_python(analyze):
    assert idle_us(analyze(STEP, *kernel(900, 900, 1000))) == {"unknown": 899, "operator": 1}


@pytest.mark.parametrize(
    ("period_us", "words"), [(5000, "100% of the idle time is in 3 gaps"), (50, "gaps under 1 ms")]
)
def test_with_kernels_alone_long_gaps_are_told_from_short_ones(analyze, period_us, words):
    kernels = [event("kernel", "gemm", n * period_us, n * period_us + 10) for n in range(4)]
    assert words in analyze(*kernels)["verdict"][-1]


def test_autograds_thread_counts_as_the_host_and_other_threads_do_not(analyze):
    backward = operator(AUTOGRAD, 0, 300, tid=2), *kernel(300, 300, 400, tid=2)
    rank = analyze(STEP, *backward, operator("aten::pin_memory", 0, 1000, tid=3))
    assert idle_us(rank) == {"operator": 300, "python": 600}


def test_self_time_has_its_shapes_and_stack(analyze):
    rank = analyze(
        STEP,
        frame("train.py(40): main", 0, 1000),
        frame("lightning/pytorch/trainer/trainer.py(500): fit", 0, 1000),
        frame("train.py(9): training_step", 0, 900),
        frame("torch/nn/modules/module.py(1): _call_impl", 0, 900),
        frame("/src/model.py(3): forward", 0, 900),
        operator("aten::linear", 0, 500),
        operator("aten::mm", 100, 400, shapes=[[8, 16], [16, 4], []]),
        *kernel(200, 200, 250),
        operator("aten::mm", 900, 1000, shapes=[[1, 1], [1, 1]]),
    )
    assert self_us(rank["ops_by_self_time"]) == {"aten::mm": 400, "aten::linear": 200}
    assert self_us(rank["ops_by_device_time"]) == {"aten::mm": 50}
    product = rank["ops_by_self_time"][0]
    assert [part["us"] for part in product["shapes"]] == [300, 100]
    stack = ["model.py:3 in forward", "train.py:9 in training_step"]
    assert product["stacks"] == [{"frames": stack, "us": 300}]
    assert "[8, 16], [16, 4] 0.300 model.py:3 in forward < train.py:9" in screen([rank])
    assert "[1, 1], [1, 1] 0.100" in screen([rank], full=True)
    assert page(rank)["operator"][0][:3] == ["aten::mm", "[8, 16], [16, 4]", " < ".join(stack)]


CLOSURE_STEP = [
    STEP,
    named(OPTIMIZER, 10, 990),
    operator("aten::mm", 20, 300),
    operator(AUTOGRAD, 300, 900, tid=2),
    operator("aten::add_", 900, 980),
]


@pytest.mark.parametrize(
    ("ranges", "expected"),
    [
        ([], {CLOSURE: 890, OPTIMIZER: 90}),
        ([named(OPTIMIZER, 0, 1000)], {CLOSURE: 890, OPTIMIZER: 110}),
        (
            [named("optimizer", 0, 1000), named("forward", 10, 300), named("backward", 300, 900)],
            {"backward": 600, "forward": 290, OPTIMIZER: 90, "optimizer": 20},
        ),
    ],
    ids=["the user's own profiler", "a wrapped optimizer", "perfkit's trace"],
)
def test_the_optimizer_does_not_come_first_for_enclosing_the_closure(analyze, ranges, expected):
    rank = analyze(*CLOSURE_STEP, *ranges)
    assert list(self_us(rank["ranges_by_self_time"]).items()) == list(expected.items())
    assert [row[0] for row in page(rank)["named range"]] == list(expected)
    assert f"total ms {next(iter(expected))} " in screen([rank])


def test_an_optimizer_that_runs_after_backward_has_no_closure(analyze):
    rank = analyze(STEP, operator(AUTOGRAD, 0, 100), named(OPTIMIZER, 100, 900))
    assert self_us(rank["ranges_by_self_time"]) == {OPTIMIZER: 800}


def test_the_rank_that_idles_most_is_shown_and_full_shows_all(tmp_path):
    for rank, fetched in enumerate([10, 800, 20]):
        events = [STEP, named(FETCH, 0, fetched), *kernel(fetched, fetched, 1000)]
        write(tmp_path / f"{rank}.json", events, rank)
    ranks = analyze_traces(tmp_path)["ranks"]
    assert screen(ranks).startswith("Rank 1: The device was idle for 80%")
    assert (screen(ranks).count("Rank "), screen(ranks, full=True).count("Rank ")) == (1, 3)


def test_names_stay_text(analyze):
    name = "[red]\x1b[2J\n"
    rank = analyze(
        STEP,
        named(name, 0, 1000),
        frame(f"{name.strip()}.py(1): f", 0, 1000),
        operator(name, 0, 1000, shapes=[name]),
        *kernel(990, 990, 1000),
    )
    cells = [cell for table in trace_tables(rank) for row in table.rows for cell in row]
    for shown in (screen([rank], full=True), " ".join(cells)):
        assert "[red]\\x1b[2J" in shown
        assert "\x1b" not in shown


SPANS = st.lists(st.tuples(st.integers(0, 40), st.integers(1, 20)), max_size=8)


@settings(deadline=None, max_examples=60)
@given(SPANS, SPANS, SPANS.filter(bool), st.sampled_from([2, 100]))
def test_attribution_matches_counting(tmp_path_factory, operators, fetches, kernels, batch_events):
    def is_in(spans, tick):
        return any(start <= tick < start + length for start, length in spans)

    operators = sorted(set(operators), key=lambda span: (span[0], -span[1]))
    idle, own = Counter(), Counter()
    for tick in range(60):
        running = [span for span in operators if is_in([span], tick)]
        own.update(map(str, running[-1:]))
        if not is_in(kernels, tick):
            outside = "python" if operators else "unknown"
            idle["loader" if is_in(fetches, tick) else "operator" if running else outside] += 1
    events = [
        named("ProfilerStep#0", 0, 60),
        *(operator(str(span), span[0], sum(span)) for span in operators),
        *(named(FETCH, span[0], sum(span)) for span in fetches),
        *(event("kernel", "gemm", span[0], sum(span)) for span in kernels),
    ]
    path = write(tmp_path_factory.getbasetemp() / "counted.json", events)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(model, "BATCH_EVENTS", batch_events)
        (rank,) = analyze_traces(path)["ranks"]
    assert idle_us(rank) == idle
    assert self_us(rank["ops_by_self_time"]) == own


def traced_run(folder, gc_us, *events):
    """Step 5 is traced, and takes 100 ms."""
    window = {"window": 1, "start": 5, "end": 6, "first_step": 5, "steps": 1, "path": "t.json"}
    us = {"forward": 9_000, "gc": lambda rank, step: gc_us * (step == 5)}
    write_run(folder, steps=9, us=us, lines=[{"kind": "trace", "status": "captured", **window}])
    write(folder / "t.json", [named("ProfilerStep#5", 0, 100_000), *events])
    return analyze_traces(folder)["ranks"][0]


@pytest.mark.parametrize("kernels", [[], kernel(95_000, 95_000, 100_000)], ids=["host", "device"])
def test_a_garbage_collection_is_not_blamed_on_the_range_that_was_open(tmp_path, kernels):
    events = named("augment", 0, 62_000), frame("weakref.py(9): remove", 30_000, 30_010)
    rank = traced_run(tmp_path, 60_000, *events, operator("aten::mm", 62_000, 100_000), *kernels)
    said = " ".join(rank["verdict"])
    assert "the host was collecting garbage" in said and "augment" not in said
    assert self_us(rank["ranges_by_self_time"]) == {"gc": 60_000, "augment": 2_000}
    assert "host collecting garbage 60.000 60%" in screen([rank])
    run = read_run(tmp_path)
    (section,) = summarise_traces(summarise(run), run, lambda *_: None)
    assert section.figures["verdict"] == rank["verdict"]


@pytest.mark.parametrize(
    ("gc_us", "is_unplaced"),
    [(0, False), (28_000, False), (15_000, True), (95_000, True)],
)
def test_a_range_keeps_its_time_unless_a_collection_fits_there(tmp_path, gc_us, is_unplaced):
    rank = traced_run(tmp_path, gc_us, named("augment", 0, 70_000), operator("aten::mm", 0, 0))
    assert self_us(rank["ranges_by_self_time"])["augment"] == 70_000
    assert ("places that the trace does not show" in rank["verdict"][-1]) == is_unplaced
