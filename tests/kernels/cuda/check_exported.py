"""Exported programs on a GPU, or on the CPU in a rehearsal."""

import pytest

import fxcast
from tests.deploy.exported import BATCH, FREE, MODELS, half_names, inputs_for, reloaded
from tests.programs import error


@pytest.mark.parametrize(("name", "kernels"), [("packed", True), ("gru", False), ("loop", True)])
def test_a_saved_program_takes_another_length(device, name, kernels):
    model = MODELS[name]().to(device).eval()

    def inputs(length):
        data, *lengths = inputs_for(model, length)
        return data.to(device), *lengths

    shapes = (*FREE, {0: BATCH})[: len(inputs(6))]
    program = reloaded(fxcast.export(model, inputs(6), dynamic_shapes=shapes, kernels=kernels))
    given = inputs(20)
    assert half_names(program)
    assert error(program.module()(*given)[0], model(*given)[0]) < 5e-3
