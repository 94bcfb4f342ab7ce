import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from tests.marks import slow
from tests.programs import (
    EVERY_TRACER,
    assert_same_program,
    compiled,
    dtypes,
    exported,
    net,
    traced,
)


def mask_of(kind, *shape):
    hidden = torch.rand(shape) < 0.3
    hidden[..., 0] = False
    return {"none": None, "bool": hidden, "float": torch.randn(shape).masked_fill(hidden, -1e9)}[
        kind
    ]


@settings(max_examples=40)
@given(st.data())
@pytest.mark.filterwarnings("ignore:Support for mismatched")
def test_multi_head_attention_with_any_options(data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    torch._dynamo.reset()
    torch.manual_seed(0)
    width, batch, batch_first = pick(16, 8), pick((3,), ()), pick(False, True)
    flags = {name: pick(False, True) for name in ("bias", "add_bias_kv", "add_zero_attn")}
    options = {name: pick(False, True) for name in ("need_weights", "average_attn_weights")}
    is_self = width == 16 and pick(False, True)
    keys = 5 if is_self else 7

    def forward(self, query, memory, padding, mask):
        memory = query if is_self else memory
        return self.attention(query, memory, memory, padding, attn_mask=mask, **options)

    def sequence(steps, size):
        return torch.randn((*batch, steps, size) if batch_first else (steps, *batch, size))

    attention = nn.MultiheadAttention(
        16, 2, kdim=width, vdim=width, batch_first=batch_first, **flags
    )
    padding = mask_of(pick("none", "bool", "float"), *batch, keys)
    mask = mask_of(pick("none", "bool", "float"), *pick((), (6 if batch else 2,)), 5, keys)
    args = (sequence(5, 16), sequence(keys, width), padding, mask)
    report = assert_same_program(net(forward, attention=attention), args, pick(*EVERY_TRACER))
    assert report.half_flops_share == 1
    assert set(dtypes(report, "softmax")) <= {"float32"}


@pytest.mark.parametrize("wrap", EVERY_TRACER)
def test_transformer(wrap):
    def forward(self, source, target, mask, padding):
        return self.model(
            source, target, tgt_mask=mask, src_key_padding_mask=padding, tgt_is_causal=True
        )

    model = net(forward, model=nn.Transformer(16, 2, 1, 1, 32, 0.0, "gelu", batch_first=True))
    causal = nn.Transformer.generate_square_subsequent_mask(4)
    args = (torch.randn(2, 6, 16), torch.randn(2, 4, 16), causal, mask_of("bool", 2, 6))
    assert assert_same_program(model, args, wrap).half_flops_share == 1


@pytest.mark.parametrize("wrap", [compiled, traced, slow(exported)])
@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("masks", ["none", "padding", "both"])
def test_encoder_layer_on_its_inference_fast_path(wrap, norm_first, masks):
    def forward(self, x, mask, padding):
        x = self.layer(x, mask, padding)
        return self.layer.self_attn(x, x, x, key_padding_mask=padding)

    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, norm_first=norm_first)
    model = net(forward, layer=layer).eval().requires_grad_(False)
    mask = mask_of("bool" if masks == "both" else "none", 5, 5)
    args = (torch.randn(3, 5, 16), mask, mask_of("none" if masks == "none" else "bool", 3, 5))
    report = assert_same_program(model, args, wrap)
    assert dtypes(report, "linear") == ["float16"] * 6
