"""Makes a training and an evaluation file from GroupLens's MovieLens ratings."""

import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from ...errors import InputError
from ..batch import offsets_of
from .writing import write_split

_HISTORY, _TRAIN_SHARE, _LIKED, _NEUTRAL = 30, 0.8, 4, 3.5
_RATINGS = {"userId": pa.int64(), "movieId": pa.int64(), "rating": pa.float32(), "timestamp": pa.int64()}
_MOVIES = {"movieId": pa.int64(), "title": pa.string(), "genres": pa.string()}


def convert_movielens(source: Path, out: Path) -> None:
    """Write train.parquet and eval.parquet into `out`, from MovieLens's zip file or folder.

    The first 80% of each user's ratings, by time, are for training.
    """
    ratings = _read(source, "ratings.csv", _RATINGS)
    ratings = ratings.sort_by([(name, "ascending") for name in ("userId", "timestamp", "movieId")])
    movies = _read(source, "movies.csv", _MOVIES)
    movies = movies.take(pc.index_in(ratings["movieId"], movies["movieId"]))
    users, movie_ids, stars = (ratings[name].to_numpy() for name in ("userId", "movieId", "rating"))
    if not len(stars) or not np.isfinite(stars).all():
        raise InputError(f"ratings.csv in {source} is empty, or has a rating that is not a number. Download it again.")
    _, firsts, counts = np.unique(users, return_index=True, return_counts=True)
    before = np.arange(len(users)) - np.repeat(firsts, counts)

    lengths = np.minimum(before, _HISTORY)
    offsets = offsets_of(lengths)
    earlier = np.arange(offsets[-1]) + np.repeat(np.arange(len(users)) - offsets[1:], lengths)
    totals = np.concatenate([[0], np.cumsum(stars[earlier], dtype=np.float64)])[offsets]
    recent_mean = (np.diff(totals) / np.maximum(lengths, 1) - _NEUTRAL).astype(np.float32)
    listed = pc.not_equal(movies["genres"], "(no genres listed)")
    genres = pc.if_else(listed, pc.split_pattern(movies["genres"], "|"), pa.scalar([], pa.list_(pa.string())))
    year = pc.struct_field(pc.extract_regex(movies["title"], r"\((?P<year>\d{4})\)\s*$"), "year")
    table = pa.table(
        {
            "user_id": users,
            "movie_id": movie_ids,
            "genres": genres,
            "year": year.cast(pa.int32()),
            "history": pa.ListArray.from_arrays(offsets, movie_ids[earlier]),
            "history_ratings": pa.ListArray.from_arrays(offsets, stars[earlier]),
            "recent_mean": pa.array(recent_mean, mask=lengths == 0),
            "rated_before": before.astype(np.int32),
            "liked": (stars >= _LIKED).astype(np.int8),
        }
    )
    early = before < np.repeat((counts * _TRAIN_SHARE).astype(np.int64), counts)
    write_split(out, table.filter(early), table.filter(~early), "MovieLens")


def _read(source: Path, name: str, columns: dict[str, pa.DataType]) -> pa.Table:
    options = csv.ConvertOptions(column_types=columns, include_columns=list(columns), null_values=[])
    try:
        if source.is_dir():
            return csv.read_csv(source / name, convert_options=options)
        with zipfile.ZipFile(source) as archive:
            member = next((member for member in archive.namelist() if Path(member).name == name), name)
            return csv.read_csv(pa.BufferReader(archive.read(member)), convert_options=options)
    except (OSError, KeyError, zipfile.BadZipFile, pa.ArrowInvalid) as error:
        raise InputError(
            f"Cannot read {name} in {source}: {error}. Give GroupLens's ml-latest-small.zip, or its folder, unchanged."
        ) from None
