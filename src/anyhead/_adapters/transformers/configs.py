"""transformers lets a config set `output_attentions` only for eager attention."""

from collections.abc import Iterator
from functools import cache, wraps
from typing import Any

from transformers import PreTrainedConfig

from anyhead._adapters.transformers.names import runs_on_anyhead


@cache
def let_configs_ask_for_weights() -> None:
    field, validator = PreTrainedConfig.output_attentions, PreTrainedConfig.validate_output_attentions

    def set_field(config: Any, value: bool) -> None:
        if runs_on_anyhead(config):
            config._output_attentions = value
        else:
            field.fset(config, value)

    @wraps(validator)
    def validate(config: Any) -> None:
        if not runs_on_anyhead(config):
            validator(config)

    PreTrainedConfig.output_attentions = field.setter(set_field)
    PreTrainedConfig.validate_output_attentions = validate
    for kind in _with_descendants(PreTrainedConfig):  # each listed its validators when it was defined
        validators = vars(kind).get("__class_validators__", [])
        validators[:] = [validate if listed is validator else listed for listed in validators]


def _with_descendants(kind: Any) -> Iterator[Any]:
    yield kind
    for child in kind.__subclasses__():
        yield from _with_descendants(child)
