"""FLOPs against counts made from each architecture's definition."""

from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.inspection.recorded import flops, recorded

# A machine with a GPU may not have it.
transformers = pytest.importorskip("transformers")

# As many tokens as the width, so that shapes alone cannot tell a product from its gradients.
BATCH, LENGTH, WIDTH, INNER, LAYERS, HEADS, WORDS, RANK = 2, 16, 32, 48, 2, 4, 40, 4
TOKENS = BATCH * LENGTH
SIZES = {"hidden_size": WIDTH, "intermediate_size": INNER, "num_hidden_layers": LAYERS}
SIZES |= {"num_attention_heads": HEADS}
IDS = torch.arange(TOKENS).reshape(BATCH, LENGTH)
IMAGES = torch.linspace(0, 1, BATCH * 3 * 32 * 32).reshape(BATCH, 3, 32, 32)


class Case(NamedTuple):
    model: nn.Module
    inputs: dict
    linear: int
    attention: int = 0

    def loss(self, call=None):
        call = self.model if call is None else call
        return call(**self.inputs)[0].float().square().mean()


def attention(length=LENGTH):
    return 3 * LAYERS * 4 * BATCH * length**2 * WIDTH


def gpt2(**options):
    sizes = {"n_positions": LENGTH, "n_embd": WIDTH, "n_layer": LAYERS, "n_head": HEADS}
    words = {"vocab_size": WORDS, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.GPT2Config(**sizes, **words, **options)
    weights = LAYERS * 12 * WIDTH**2 + WIDTH * WORDS
    inputs = {"input_ids": IDS, "use_cache": False}
    return Case(transformers.GPT2LMHeadModel(config), inputs, 6 * TOKENS * weights, attention())


def llama(**options):
    config = transformers.LlamaConfig(vocab_size=WORDS, num_key_value_heads=2, **SIZES, **options)
    weights = LAYERS * (3 * WIDTH**2 + 3 * WIDTH * INNER) + WIDTH * WORDS
    inputs = {"input_ids": IDS, "use_cache": False}
    return Case(transformers.LlamaForCausalLM(config), inputs, 6 * TOKENS * weights, attention())


def llama_with_lora(checkpointed=False):
    full = llama()
    if checkpointed:
        full.model.enable_input_require_grads()
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=RANK, target_modules=["q_proj", "v_proj"])
    adapters = RANK * (2 * WIDTH + WIDTH + WIDTH // 2)
    linear = full.linear * 2 // 3 + 6 * TOKENS * LAYERS * adapters
    # Nothing before the first layer's projections needs a gradient.
    linear -= 0 if checkpointed else 2 * TOKENS * (2 * WIDTH**2 + 2 * RANK * WIDTH)
    return full._replace(model=peft.get_peft_model(full.model, config), linear=linear)


def bert():
    model = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=WORDS, **SIZES))
    weights = LAYERS * (4 * WIDTH**2 + 2 * WIDTH * INNER) + WIDTH**2 + WIDTH * WORDS
    return Case(model, {"input_ids": IDS}, 6 * TOKENS * weights, attention())


def vit():
    config = transformers.ViTConfig(image_size=32, patch_size=8, **SIZES)
    blocks = 6 * BATCH * 17 * LAYERS * (4 * WIDTH**2 + 2 * WIDTH * INNER)
    patches = 4 * BATCH * 16 * 3 * 8 * 8 * WIDTH
    model = transformers.ViTModel(config, add_pooling_layer=False)
    return Case(model, {"pixel_values": IMAGES}, blocks + patches, attention(17))


def resnet():
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic"
    )
    stem = 16**2 * 3 * 8 * 7 * 7
    stages = 8**2 * 2 * 8 * 8 * 9 + 4**2 * (8 * 16 * 9 + 16 * 16 * 9 + 8 * 16)
    model = transformers.ResNetModel(config)
    return Case(model, {"pixel_values": IMAGES}, BATCH * (4 * stem + 6 * stages))


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(INNER, WORDS)
        self.layers = kind(WIDTH, INNER, LAYERS, batch_first=True)

    def forward(self, ids):
        return (self.head(self.layers(self.embed(ids))[0]),)


def lstm(kind=nn.LSTM, gates=4):
    weights = gates * INNER * (WIDTH + 3 * INNER) + INNER * WORDS
    return Case(Recurrent(kind), {"ids": IDS}, 6 * TOKENS * weights)


MODELS = [gpt2, llama, llama_with_lora, bert, vit, resnet, lstm]


def checkpointed(make, reentrant):
    """The case, and what to call for it."""
    case = make(checkpointed=True) if make is llama_with_lora else make()
    if make in (resnet, lstm):
        (given,) = case.inputs.values()
        return case, lambda **_: checkpoint(case.model, given, use_reentrant=False)
    case.model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return case, case.model


def assert_counted(line, case):
    assert line["uncounted"] == []
    assert flops(line) == pytest.approx(case.linear + case.attention, rel=0.02)
    assert line["linear_flops"] == pytest.approx(case.linear, rel=0.02)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    yield
    torch.compiler.reset()


@pytest.mark.parametrize("make", MODELS)
def test_eager(make):
    case = make()
    line = recorded(case.model, case.loss)
    assert_counted(line, case)
    assert line["recomputed_flops"] == 0
    assert line["flops_by_dtype"] == {"float32": flops(line)}


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize(
    ("make", "reentrant"),
    [(make, False) for make in MODELS] + [(make, True) for make in MODELS[:5]],
)
def test_recomputation_is_left_out(make, reentrant):
    case, call = checkpointed(make, reentrant)
    line = recorded(case.model, lambda: case.loss(call))
    assert_counted(line, case)
    assert 0.15 < line["recomputed_flops"] / flops(line) < 0.5


@pytest.mark.parametrize("make", MODELS)
def test_compiled(make):
    case = make()
    compiled = torch.compile(case.model, backend="aot_eager")
    assert_counted(recorded(compiled, lambda: case.loss(compiled)), case)


def test_a_compiled_backward_recomputes_around_frozen_weights():
    case, _ = checkpointed(llama_with_lora, reentrant=False)
    compiled = torch.compile(case.model, backend="aot_eager")
    line = recorded(compiled, lambda: case.loss(compiled))
    assert_counted(line, case)
    assert line["recomputed_flops"] > 0.25 * flops(line)


# Inductor on CPU would need half a minute of a C++ compiler.
@pytest.mark.parametrize(
    ("backend", "device"),
    [("aot_eager", "cpu"), pytest.param("inductor", "cuda", marks=pytest.mark.gpu)],
)
def test_autocast_inside_a_compiled_graph(backend, device):
    model = nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(2))).to(device)
    compiled = torch.compile(torch.autocast(device, torch.bfloat16)(model.forward), backend=backend)
    line = recorded(model, lambda: compiled(torch.ones(4, 8, device=device)).sum(), 1, device)
    assert line["flops_by_dtype"] == {"bfloat16": 5 * 2 * 4 * 8 * 8}


@pytest.mark.parametrize(
    ("path", "source"),
    [
        ("/site-packages/torch/cuda/graphs.py", "def replay(): pass"),
        ("/torchinductor_me/abc.py", "def replay(): return 1 or triton_tem_fused_mm_0.run(0)"),
    ],
)
def test_flops_are_not_known_if_products_ran_out_of_sight(path, source):
    model, names = nn.Linear(4, 4), {}
    exec(compile(source, path, "exec"), names)
    line = recorded(model, lambda: (names["replay"](), model(torch.ones(4)).sum())[1])
    assert (flops(line), len(line["uncounted"])) == (0, 1)


@pytest.mark.gpu
def test_flops_are_not_known_under_cuda_graphs():
    model, x = nn.Linear(8, 8).cuda(), torch.ones(4, 8, device="cuda")
    compiled = torch.compile(model, mode="reduce-overhead")

    def loss():
        model.zero_grad()
        return compiled(x).sum()

    assert recorded(model, loss, 4, "cuda")["uncounted"] == ["device graphs"]


@pytest.mark.parametrize("make", [gpt2, llama])
def test_attention_written_out_counts_as_the_fused_one_does(make):
    case = make(attn_implementation="eager")
    assert_counted(recorded(case.model, case.loss), case)


@pytest.mark.parametrize("make", [gpt2, vit])
def test_under_autocast(make):
    case = make()
    line = recorded(case.model, torch.autocast("cpu", torch.bfloat16)(case.loss))
    assert_counted(line, case)
    assert list(line["flops_by_dtype"]) == ["bfloat16"]


def test_a_recurrent_layer_that_is_not_fused():
    case = lstm(nn.GRU, gates=3)
    assert_counted(recorded(case.model, case.loss), case)


@pytest.mark.parametrize("make", [llama, resnet])
def test_a_teachers_pass_counts_as_one_forward(make):
    case, teacher = make(), make()

    def loss():
        with torch.no_grad():
            target = teacher.loss()
        return case.loss() - target

    line = recorded(case.model, loss)
    stem = BATCH * 2 * 16**2 * 3 * 8 * 7 * 7 if make is resnet else 0
    forward = (case.linear + case.attention + stem) / 3
    assert flops(line) == pytest.approx(case.linear + case.attention + forward, rel=0.01)
    (row,) = [row for row in line["modules"] if row["name"].startswith("(")]
    assert row["flops"] == pytest.approx(forward, rel=0.01)


def test_a_gradient_penalty_is_no_recomputation():
    model, x = nn.Linear(8, 8, bias=False), torch.ones(8, 8, requires_grad=True)

    def loss():
        (gradient,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        return gradient.square().sum()

    line = recorded(model, loss)
    assert (flops(line), line["recomputed_flops"]) == (6 * 2 * 8**3, 0)


def test_transposed_grouped_and_frozen_convolutions():
    frozen = nn.Conv1d(6, 6, 5, stride=2, padding=2, groups=2).requires_grad_(False)
    model = nn.Sequential(nn.Conv1d(1, 6, 1), frozen, nn.ConvTranspose1d(6, 8, 2, stride=2))
    line = recorded(model, lambda: model(torch.ones(2, 1, 20)).sum())
    assert flops(line) == 2 * 2 * (2 * 20 * 6 + 2 * 10 * 6 * 3 * 5 + 3 * 10 * 6 * 8 * 2)


def test_dtypes_follow_autocast_and_the_weights():
    layers = nn.ModuleList([nn.Linear(8, 16), nn.Linear(16, 4), nn.Linear(4, 2).double()])

    def loss():
        with torch.autocast("cpu", torch.bfloat16):
            hidden = layers[0](torch.ones(3, 8))
        return layers[2](layers[1](hidden.float()).double()).sum()

    expected = {"bfloat16": 4 * 3 * 128, "float32": 6 * 3 * 64, "float64": 6 * 3 * 8}
    assert recorded(layers, loss)["flops_by_dtype"] == expected


def test_each_module_has_its_own_forward_and_backward():
    case = llama()
    rows = {row["name"]: row for row in recorded(case.model, case.loss)["modules"]}
    assert rows["lm_head"]["flops"] == 6 * TOKENS * WIDTH * WORDS
    assert rows["model.layers.*.mlp.up_proj"]["flops"] == 6 * TOKENS * LAYERS * WIDTH * INNER
    assert rows["model.layers.*.self_attn"]["flops"] == attention()
    assert rows["model.layers.*.self_attn"]["type"] == "LlamaAttention"


def test_a_product_with_no_formula_is_named():
    @torch.library.custom_op("perfkit_tests::own_attention", mutates_args=())
    def own_attention(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    model = nn.Linear(4, 4)
    line = recorded(model, lambda: model(own_attention(torch.ones(4))).sum())
    assert line["uncounted"] == ["perfkit_tests::own_attention"]


@pytest.mark.gpu
@pytest.mark.parametrize("make", [llama, resnet, lstm])
def test_on_cuda(make):
    case = make()
    case = case._replace(
        inputs={k: v.cuda() if k != "use_cache" else v for k, v in case.inputs.items()}
    )
    assert_counted(recorded(case.model.cuda(), case.loss, device_kind="cuda"), case)
