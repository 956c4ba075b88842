"""The families of encoder, by the name that checkpoints use. A new family is one more entry here."""

from collections.abc import Mapping

from zipssl.config import from_dict
from zipssl.errors import UserError
from zipssl.models.config import EncoderConfig
from zipssl.models.encoder import Encoder
from zipssl.models.zapformer.model import Zapformer
from zipssl.models.zipformer.model import Zipformer

FAMILIES: dict[str, type[Encoder]] = {"zipformer": Zipformer, "zapformer": Zapformer}
DEFAULT_FAMILY = "zipformer"


def build_encoder(config: EncoderConfig) -> Encoder:
    return FAMILIES[config.family](config)


def config_to_dict(config: EncoderConfig) -> dict[str, object]:
    return {"family": config.family, **vars(config)}


def config_from_dict(saved: Mapping[str, object]) -> EncoderConfig:
    values, remedy = dict(saved), "Use the version of zipssl that wrote it."
    family = str(values.pop("family", None))
    if family not in FAMILIES:
        raise UserError(f"The encoder is of an unknown family, {family!r}.", remedy)
    example = FAMILIES[family].presets["base"]
    if unknown := sorted(values.keys() - vars(example).keys()):
        raise UserError(f"The encoder's configuration has unknown settings: {', '.join(unknown)}.", remedy)
    return from_dict(type(example), values)
