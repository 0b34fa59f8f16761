"""Checks a config against its data and model, before any cluster starts."""

from dataclasses import dataclass

from app.config import Config
from app.data.decode import Decoder
from app.data.files import GroupReader, RowGroup, find_row_groups
from app.data.pretrained import find_pretrained, read_pretrained
from app.models.build import build_model

_SAMPLE_ROWS = 4096


@dataclass(frozen=True)
class Job:
    """What every rank is given. The files are listed once, so that all ranks see the same ones."""

    config: Config
    train: list[RowGroup]
    eval: list[RowGroup]
    pretrained: dict[str, list[RowGroup]]
    ids_per_sample: list[float]


def prepare_job(config: Config) -> Job:
    decoder = Decoder(config)

    def sample(groups: list[RowGroup]) -> list[float]:
        first_row, records = next(GroupReader(decoder.columns).pieces(groups[0], _SAMPLE_ROWS))
        return decoder.decode(records, groups[0].path, first_row).ids.lengths.mean(axis=0).tolist()

    train, evaluation = find_row_groups("data.train", config.data.train, decoder.columns), []
    ids_per_sample = sample(train)
    if config.data.eval:
        evaluation = find_row_groups("data.eval", config.data.eval, decoder.columns)
        sample(evaluation)
    pretrained = {name: find_pretrained(name, table) for name, table in config.tables.items() if table.init_from}
    for name, groups in pretrained.items():
        next(read_pretrained(name, config.tables[name], groups, _SAMPLE_ROWS))
    build_model(config)
    return Job(config, train, evaluation, pretrained, ids_per_sample)
