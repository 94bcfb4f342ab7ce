"""The names and signatures that every later release must keep."""

import inspect

import torch

import fxcast

PINNED = {
    "Policy": "(dtype=torch.float16, whitelist=(), blacklist=(), half_modules=(), "
    "float_modules=(), weight_cache='auto', kernels=True, pins=(), scale_gradients=True)",
    "calibrate": "(model, batches, *, policy=None, headroom=2.0, tolerance=0.01)",
    "clear_cache": "()",
    "compare": "(model, args, kwargs=None, *, policy=None, gradients=False)",
    "disable": "(model)",
    "enable": "(model, *, policy=None, **options)",
    "explain": "(model, args, kwargs=None, *, policy=None)",
    "export": "(model, args, kwargs=None, *, dynamic_shapes=None, policy=None, **fields)",
    "freeze": "(model, args, kwargs=None, *, policy=None, **fields)",
    "report": "(gm=None)",
    "transform": "(gm, example_inputs=None, *, policy=None, **fields)",
    "amp.disable_casts": "()",
    "amp.float_function": "(function)",
    "amp.half_function": "(function)",
    "amp.init": "(enable_caching=True, verbose=False, *, enabled=True, loss_scale='dynamic', "
    "allow_banned=False)",
    "amp.initialize": "(models, optimizers=None, enabled=True, opt_level='O1', "
    "cast_model_type=None, patch_torch_functions=None, keep_batchnorm_fp32=None, "
    "master_weights=None, loss_scale=None, cast_model_outputs=None, num_losses=1, verbosity=1, "
    "min_loss_scale=None, max_loss_scale=16777216.0)",
    "amp.load_state_dict": "(state_dict)",
    "amp.master_params": "(optimizer)",
    "amp.scale_loss": "(loss, optimizers, loss_id=0, model=None, delay_unscale=False, "
    "delay_overflow_check=False)",
    "amp.state_dict": "(destination=None)",
    "amp.promote_function": "(function)",
    "amp.register_float_function": "(module, name)",
    "amp.register_float_module": "(module_class, cast_args=False)",
    "amp.register_half_function": "(module, name)",
    "amp.register_promote_function": "(module, name)",
    "amp.reset": "()",
}


def parameters(function):
    signature = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return str(signature.replace(parameters=bare, return_annotation=signature.empty))


def test_public_names_and_signatures():
    functions = {
        name: getattr(fxcast, name) for name in fxcast.__all__ if name not in ("amp", "nn")
    }
    functions |= {f"amp.{name}": getattr(fxcast.amp, name) for name in fxcast.amp.__all__}
    assert {name: parameters(function) for name, function in functions.items()} == PINNED
    assert fxcast.nn.__all__ == ["SRU", "SRUCell"]


def test_methods_fields_and_options():
    assert [parameters(x) for x in (fxcast.Policy.save, fxcast.Policy.load)] == [
        "(self, path)",
        "(path)",
    ]
    model, x = torch.nn.Linear(4, 4), torch.randn(2, 4)
    options = {"policy": None, "compiler": "eager", "verbose": False, "mode": None, "inductor": {}}
    torch.compile(model, backend="fxcast", options=options)(x)
    report, comparison = fxcast.report(), fxcast.compare(model, x, gradients=True)
    for owner, names in [
        (report, "graphs half_flops_share casts_inserted casts_shared lowered_ops notes to_dict"),
        (report, "cached_weights cached_bytes cache_hits cache_misses cache_bytes_held"),
        (report.rows[0], "graph name module op dtype reason kernel shared flops source"),
        (comparison, "error failure first_problem"),
        (comparison.rows[0], "module op source code dtype peak headroom error error_added"),
        (comparison.gradients, "error underflow_share scale scaled_error needs_scaler worst"),
        (fxcast.errors, "FxcastWarning"),
    ]:
        assert set(names.split()) <= set(dir(owner))


def test_a_route_can_be_forced_by_its_released_path():
    from fxcast.kernels.cuda.rnn import force_route

    assert force_route is fxcast.ops.routes.cuda.force_route
