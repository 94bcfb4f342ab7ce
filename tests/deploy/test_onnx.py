"""From `fxcast.export` and `fxcast.transform` to ONNX Runtime."""

import collections
import io
import subprocess
import sys

import pytest
import torch
from torch import nn

import fxcast
from fxcast.errors import FxcastWarning
from tests.deploy.exported import FREE, MODELS, Net, assert_matches, exported, inputs_for, reloaded
from tests.programs import error

pytestmark = pytest.mark.slow


def runner(model):
    import onnxruntime

    session = onnxruntime.InferenceSession(model.SerializeToString())
    names = [x.name for x in session.get_inputs()]
    return lambda *inputs: session.run(
        None, dict(zip(names, (x.numpy() for x in inputs), strict=True))
    )


def converted(model, *args, **options):
    return torch.onnx.export(model, *args, verbose=False, **options).model_proto


def loops_in(model):
    kinds = (node.op_type for node in model.graph.node)
    return collections.Counter(x for x in kinds if x in ("LSTM", "GRU", "RNN", "Scan", "Loop"))


def test_saved_layers_become_onnxs_own_with_half_weights():
    def forward(self, x):
        x, state = self.lstm(x)
        return self.rnn(self.gru(x)[0]), state

    lstm, rnn = nn.LSTM(16, 16), nn.RNN(8, 8, nonlinearity="relu", bias=False)
    model = Net(forward, lstm=lstm, gru=nn.GRU(16, 8), rnn=rnn)
    result = converted(reloaded(exported(model, kernels=False)))
    assert loops_in(result) == {"LSTM": 1, "GRU": 1, "RNN": 1}
    matrices = [x for x in result.graph.initializer if len(x.dims) == 3 and min(x.dims[1:]) > 1]
    assert [x.data_type for x in matrices] == [matrices[0].FLOAT16] * 6
    assert_matches(runner(result), model, [(40, 2), (1, 1)])


def test_a_program_with_kernels_is_translated_and_left_as_it_is():
    def forward(self, x):
        return self.loop(self.rnn(x)[0])

    model = Net(forward, rnn=nn.RNN(16, 16), loop=MODELS["loop"]())
    program = exported(model)
    code = program.graph_module.code
    result = converted(program)
    assert result.ByteSize() < 6000 + 2 * sum(x.numel() for x in model.parameters())
    assert loops_in(result) == {"RNN": 1, "Scan": 1} and program.graph_module.code == code
    assert_matches(runner(result), model)


def test_a_decomposed_program_with_kernels_says_what_to_do():
    with pytest.raises(ValueError, match="before run_decompositions"):
        converted(exported(MODELS["gru"]()).run_decompositions())


def test_a_loop_of_a_derived_length_carries_booleans():
    def forward(self, x):
        h, is_done = x[0], x[0] > 1
        for step in x[1:]:
            h, is_done = self.fc(h).masked_fill(is_done, 0) + step, is_done | (step > 1)
        return h

    model = Net(forward, fc=nn.Linear(16, 16))
    assert_matches(runner(converted(exported(model, kernels=False))), model)


def test_a_transformed_module_keeps_its_length():
    def forward(self, x):
        return self.sru(self.rnn(x)[0])[0]

    model = Net(forward, rnn=nn.RNN(16, 8), sru=fxcast.nn.SRU(8, 4, 1, use_tanh=True)).eval()
    transformed = fxcast.transform(torch.fx.symbolic_trace(model), kernels=False).eval()
    result = converted(transformed, inputs_for(model), dynamic_shapes=FREE)
    assert loops_in(result) == {"RNN": 1, "Scan": 1}
    assert_matches(runner(result), model)


@pytest.mark.parametrize("route", ["export", "transform"])
def test_a_batch_norm_after_a_half_layer(route):
    layers = nn.Sequential(nn.Conv1d(16, 8, 3, padding=1), nn.BatchNorm1d(8), nn.ReLU())
    model = Net(lambda self, x: self.layers(x.permute(1, 2, 0)), layers=layers)
    model(*inputs_for(model))
    if route == "export":
        result = converted(exported(model.eval(), kernels=False))
    else:
        transformed = fxcast.transform(torch.fx.symbolic_trace(model.eval()), kernels=False)
        result = converted(transformed, inputs_for(model), dynamic_shapes=FREE)
    assert_matches(runner(result), model)


def test_a_transformed_module_of_one_length_is_refused():
    model = Net(lambda self, x: self.fc(x) + torch.ones(6, 1, 1), fc=nn.Linear(16, 4))
    transformed = fxcast.transform(torch.fx.symbolic_trace(model), kernels=False).eval()
    with pytest.raises(ValueError, match=r"dimension 0 of x cannot stay dynamic.*fxcast.export"):
        converted(transformed, inputs_for(model), dynamic_shapes=FREE)


def test_the_older_exporter_warns_that_it_fixes_an_srus_length():
    model = Net(lambda self, x: self.sru(x)[0], sru=fxcast.nn.SRU(16, 16, 1)).eval()
    transformed = fxcast.transform(torch.fx.symbolic_trace(model), kernels=False)
    with pytest.warns(FxcastWarning, match="fixes the length of an SRU"):
        torch.onnx.export(transformed, inputs_for(model, 2), io.BytesIO(), dynamo=False)


def test_the_older_exporter_says_what_to_do_about_kernels():
    model = Net(lambda self, x: self.rnn(x)[0], rnn=nn.GRU(16, 16)).eval()
    transformed = fxcast.transform(torch.fx.symbolic_trace(model))
    with pytest.raises(RuntimeError, match=r"dynamo=False.*fxcast\.export"):
        torch.onnx.export(transformed, inputs_for(model), io.BytesIO(), dynamo=False)


def _recurrent_head(self, x):
    return self.head(self.rnn(x)[0])


def _transposed_head(self, x):
    return self.head(x.transpose(0, 1))


@pytest.mark.parametrize("forward", [_recurrent_head, _transposed_head])
def test_a_half_product_after_a_transposed_batch_loads(forward, tmp_path):
    rnn = nn.LSTM(16, 16, batch_first=True)
    model = Net(forward, rnn=rnn, head=nn.Linear(16, 16)).half()
    input = torch.randn(6, 3, 16).half()
    program = fxcast.export(model, input, dynamic_shapes=FREE, kernels=False)
    result = converted(reloaded(program))
    (path := tmp_path / "model.onnx").write_bytes(result.SerializeToString())
    # A crash would take the whole test run with it.
    load = "import onnxruntime, sys; onnxruntime.InferenceSession(sys.argv[1])"
    subprocess.run([sys.executable, "-c", load, path], check=True)
    assert error(torch.as_tensor(runner(result)(input)[0]), model.double()(input.double())) < 3e-3
