"""Giving a connection the data converter that the configuration names."""

import dataclasses
import os

from temporalio.client import Client
from temporalio.converter import DataConverter, DefaultFailureConverterWithEncodedAttributes

from sluicegate import handlers
from sluicegate.model.config import Config
from sluicegate.model.errors import ConfigError
from sluicegate.store.encryption import Encryption


def configured_converter(
    config: Config, base: DataConverter = DataConverter.default
) -> DataConverter | None:
    """None if the configuration leaves the converter alone."""
    if config.data_converter:
        converter = handlers.load_object(config.data_converter, config)
        if not isinstance(converter, DataConverter):
            raise ConfigError(
                f"data_converter: {config.data_converter!r} is a {type(converter).__name__}, "
                "and not a temporalio.converter.DataConverter"
            )
        return converter
    if not (variable := config.encryption_keys_env):
        return None
    if not (keys := os.environ.get(variable, "").strip()):
        raise ConfigError(
            f"encryption_keys_env: {variable} is not set; give it the deployment's keys, or for "
            "a new deployment one from `sluicegate keygen`"
        )
    return dataclasses.replace(
        base,
        payload_codec=Encryption(keys, variable),
        failure_converter_class=DefaultFailureConverterWithEncodedAttributes,
    )


def with_converter(temporal: Client, config: Config) -> Client:
    if (converter := configured_converter(config, temporal.data_converter)) is None:
        return temporal
    own = temporal.data_converter.payload_codec
    if own and type(own) is not type(converter.payload_codec):
        raise ConfigError(
            f"the connection has a codec of its own ({type(own).__name__}), so the configuration "
            "cannot also set encryption_keys_env or data_converter"
        )
    settings = temporal.config()
    settings["data_converter"] = converter
    return Client(**settings)
