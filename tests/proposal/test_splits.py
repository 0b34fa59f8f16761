"""`init` on a folder that is already split into training and eval data."""

import pyarrow as pa
import pytest

from app.config.yaml_text import parse_yaml
from app.proposal.writing import propose_config
from tests.support.formats import FORMATS

ROWS = pa.table({"user_id": [x % 7 for x in range(60)], "y": [x % 2 for x in range(60)]})


def proposed(folder, names, unlabelled=(), scheme="", evaluation=()):
    for name in names:
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(FORMATS[path.suffix.lower()[1:]](ROWS.drop_columns(["y"] * (name in unlabelled))))
    text = propose_config(f"{scheme}{folder}", ["y"], evaluation, [], None).replace(f"{scheme}{folder}", "DATA")
    return tuple(map(parse_yaml(text, "proposal")["data"].get, ("train", "eval")))


@pytest.mark.parametrize("scheme", ["", "file://"])
@pytest.mark.parametrize(
    ("names", "train", "evaluation"),
    [
        ("train_sample.csv valid_sample.csv test_sample.csv", "train_sample.csv", "valid_sample.csv"),
        ("clicks_train.csv clicks_test.csv items.csv", "clicks_train.csv", "clicks_test.csv"),
        ("TRAIN.CSV ClicksValidation.csv", "TRAIN.CSV", "ClicksValidation.csv"),
        ("training/a.csv testing/a.csv ._training.csv", "training", "testing"),
        ("ab_test_train.csv ab_test_dev.csv", "ab_test_train.csv", "ab_test_dev.csv"),
        ("train.csv train_labels.csv test.csv", "train.csv", "test.csv"),
        ("train-00000.parquet train-00001.parquet test-00000.parquet", "train-*", "test-00000.parquet"),
    ],
)
def test_it_trains_on_the_training_part_and_evaluates_on_the_validation_part(
    tmp_path, scheme, names, train, evaluation
):
    assert proposed(tmp_path, names.split(), scheme=scheme) == (f"DATA/{train}", f"DATA/{evaluation}")


@pytest.mark.parametrize("names", ["constraint.csv contest.csv", "train-0.csv train-1.csv", "a.csv test.csv"])
def test_a_folder_that_is_not_split_is_taken_whole(tmp_path, names):
    assert proposed(tmp_path, names.split()) == ("DATA", None)


def test_parts_that_no_short_glob_names_are_listed(tmp_path):
    names = ["a_train.csv", "b_train.csv", "a_valid.csv"]
    assert proposed(tmp_path, names) == (["DATA/a_train.csv", "DATA/b_train.csv"], "DATA/a_valid.csv")


def test_a_competition_s_test_file_without_labels_is_neither_trained_nor_evaluated_on(tmp_path):
    assert proposed(tmp_path, ["train.csv", "test.csv"], unlabelled=["test.csv"]) == ("DATA/train.csv", None)


def test_nor_is_it_if_the_files_have_no_header(tmp_path):
    (tmp_path / "train.txt").write_text("".join(f"{x % 2}\tu{x % 7}\ti{x % 5}\n" for x in range(60)))
    (tmp_path / "test.txt").write_text("u1\ti1\nu2\ti2\n")
    assert proposed(tmp_path, []) == ("DATA/train.txt", None)


def test_eval_data_that_is_given_stands(tmp_path):
    assert proposed(tmp_path, ["a_train.csv", "a_test.csv"], evaluation=["later"]) == ("DATA/a_train.csv", "later")
