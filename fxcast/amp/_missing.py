"""What to write in the place of the names of apex.amp that fxcast lacks."""

_STATE = "amp.state_dict(). No loss scale is applied, so there is none to read or set"
_LISTS = "fxcast.enable(model, whitelist=[...], blacklist=[...])"
_TRAINING = "amp.initialize(model, optimizer) and amp.scale_loss(loss, optimizer)"
_INSTEAD = {
    **dict.fromkeys(("_amp_state", "scaler", "LossScaler", "loss_scalers"), _STATE),
    **dict.fromkeys(("lists", "wrap"), _LISTS),
    **dict.fromkeys(("autocast", "custom_fwd", "custom_bwd", "GradScaler"), "torch.amp.{}"),
    "_clear_cache": "fxcast.clear_cache()",
}


def missing(name: str) -> AttributeError:
    instead = _INSTEAD.get(name, _TRAINING).format(name)
    return AttributeError(f"fxcast.amp has no {name!r}. Use {instead}. See docs/migrating.md")
