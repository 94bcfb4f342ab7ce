"""`torch.autograd.Variable` is traced where it is a `detach`, and otherwise left to Dynamo."""

import pytest
import torch
from torch.autograd import Variable

from tests.capture.helpers import Compiled
from tests.capture.loops.helpers import Captured, Cell, Lowered, check


def test_a_loop_that_wraps_its_tensors_is_one_scan():
    def wraps(cell, x):
        h, outputs = Variable(x.new_zeros(3, 4), requires_grad=False), []
        for step in x:
            h = cell(step @ Variable(cell.weight), h) + Variable(h.data, False, volatile=False)
            outputs.append(h * torch.autograd.Variable(data=step))
        return torch.stack(outputs)

    lowered = check(wraps, Cell(), backend=Lowered())
    assert (len(lowered.graphs), lowered.loops, lowered.notes) == (1, 1, [])


def test_the_result_is_another_tensor_with_the_same_memory_and_no_history():
    def writes(x):
        y = x + 1
        alias = Variable(y)
        alias.mul_(2)
        return y, alias, Variable(x), alias is y

    x = torch.randn(3, requires_grad=True)
    found, expected = Compiled(writes)(x), writes(x)
    torch.testing.assert_close(found, expected)
    assert [tensor.requires_grad for tensor in found[:3]] == [True, False, False]
    assert (found[1].data_ptr(), found[2].data_ptr()) == (found[0].data_ptr(), x.data_ptr())


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("reshape", [lambda x: x.unsqueeze_(0).unsqueeze_(2), lambda x: x.t_()])
def test_the_result_can_be_reshaped_in_place(reshape, dynamic):
    def reshapes(x):
        alias = Variable(x * 2)
        reshape(alias)
        layout = alias.shape, alias.dim(), alias.ndim, alias.stride(), alias.is_contiguous()
        return alias * len(alias) * alias.size(1), layout

    x = torch.randn(3, 2)
    (found, layout), expected = Compiled(reshapes, dynamic=dynamic)(x), reshapes(x)
    assert torch.equal(found, expected[0]) and layout == expected[1]


def test_every_tensor_is_an_instance():
    def repackaged(state):
        if isinstance(state, (str, Variable)):
            return Variable(state.data)
        return tuple(repackaged(x) for x in state)

    def truncates(cell, x):
        h = c = x[0]
        for step in x:
            h, c = repackaged((cell(step, h), c + h))
        return h * x, c, isinstance(h, Variable), isinstance([h], Variable)

    assert check(truncates, Cell()).loops == 1


def test_a_tensor_is_an_instance_of_a_union_that_has_the_class():
    def asks(x):
        return x * 2, isinstance(x, Variable | int), isinstance(x, str | int)

    assert Compiled(asks)(torch.ones(3))[1:] == (True, False)


def test_an_array_is_no_instance():
    """That question is left to Dynamo, which in torch 2.15 breaks the graph to ask it."""

    def scaled(x, factor):
        factor = factor if isinstance(factor, Variable) else Variable(torch.from_numpy(factor))
        return x * factor.float()

    x = torch.randn(3)
    assert torch.equal(Compiled(scaled, fullgraph=False)(x, x.numpy()), x * x)


def test_a_leaf_that_is_asked_for_gets_its_gradient():
    def wraps(x):
        leaf = Variable(x * 2, requires_grad=True)
        return leaf, leaf.square().sum()

    leaf, loss = torch.compile(wraps, backend=Captured())(torch.randn(3))
    loss.backward()
    torch.testing.assert_close(leaf.grad, 2 * leaf)


class Marked(torch.Tensor):
    pass


def test_a_subclass_still_comes_back_as_a_plain_tensor():
    compiled = torch.compile(lambda x: Variable(x) + 1, backend=Captured())
    assert type(compiled(torch.ones(3).as_subclass(Marked))) is torch.Tensor


def test_volatile_still_warns_and_a_list_is_still_refused():
    compiled = torch.compile(lambda x, old: Variable(x, volatile=old), backend=Captured())
    with pytest.warns(UserWarning, match="volatile was removed"):
        compiled(torch.ones(3), True)
    with pytest.raises(TypeError, match="has to be a tensor"):
        compiled([torch.ones(3)], False)


def test_another_backend_still_breaks_its_graph():
    with pytest.raises(torch._dynamo.exc.Unsupported):
        torch.compile(lambda x: Variable(x) + 1, backend="eager", fullgraph=True)(torch.ones(3))
