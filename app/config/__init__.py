"""The config: a tree of dataclasses, read from YAML and overrides."""

from .load import build_config, load_config
from .schema import Config
from .sparse import SparseConfig
from .tables import EmbeddingConfig, Feature, TableConfig

__all__ = ["Config", "EmbeddingConfig", "Feature", "SparseConfig", "TableConfig", "build_config", "load_config"]
