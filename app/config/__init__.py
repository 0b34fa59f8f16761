"""The config: a tree of dataclasses, read from YAML and overrides."""

from app.config.load import build_config, load_config
from app.config.schema import Config
from app.config.tables import EmbeddingConfig, Feature, TableConfig

__all__ = ["Config", "EmbeddingConfig", "Feature", "TableConfig", "build_config", "load_config"]
