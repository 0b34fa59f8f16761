import pytest

from app.config import build_config
from tests.support.clicks import click_config
from tests.support.servers import embank


@pytest.mark.parametrize("value", ["!!bool maybe", "!!timestamp soon", "!!int ''", "!!map [1]", "!!binary YQ=="])
def test_a_value_that_does_not_fit_its_yaml_tag_is_named_by_the_command(tmp_path, value):
    (tmp_path / "run.yaml").write_text(f"data:\n  shuffle: {value}\n")
    done = embank("train", "run.yaml", cwd=tmp_path)
    assert done.returncode == 2
    assert done.stderr.startswith("Error: run.yaml, line 2 is not valid YAML")


def test_a_number_in_quotes_is_that_number():
    config = build_config(click_config("a"), ["train.lr='1e-2'", "run.seed='9007199254740993'", "data.label='7'"])
    assert (config.train.lr, config.run.seed, config.data.label) == (0.01, 2**53 + 1, "7")
