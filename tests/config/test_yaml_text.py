import pytest

from tests.support.servers import embank


@pytest.mark.parametrize("value", ["!!bool maybe", "!!timestamp soon", "!!int ''", "!!map [1]", "!!binary YQ=="])
def test_a_value_that_does_not_fit_its_yaml_tag_is_named_by_the_command(tmp_path, value):
    (tmp_path / "run.yaml").write_text(f"data:\n  shuffle: {value}\n")
    done = embank("train", "run.yaml", cwd=tmp_path)
    assert done.returncode == 2
    assert done.stderr.startswith("Error: run.yaml, line 2 is not valid YAML")
