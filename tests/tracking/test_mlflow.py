import pytest
from mlflow import MlflowClient

from app.config import build_config
from app.tracking.events import Progress, Started, Summary
from app.tracking.mlflow_sink import MlflowSink
from app.tracking.series import Series, params_of, safe_name
from tests.support.servers import free_port, mlflow_server, wait_until


def config_with(names, *overrides):
    tables = {name: {"dim": 2, "features": [f"c{i}"]} for i, name in enumerate(names)}
    return build_config({"data": {"train": "unused", "label": "y"}, "tables": tables}, overrides)


def progress(step, hits, misses, names=("t",), losses=1):
    counts = {"rows": 7, "lookups": 100 * step, "cache_hits": hits, "cache_misses": misses, "evictions": 3}
    tables = dict.fromkeys(names, counts | {"ssd_read_bytes": 11, "ssd_write_bytes": 13})
    return Progress(step, 9999, 10 * step, 2.0 * step, [0.5] * losses, {"read": 0.5 * step}, tables)


def test_rates_cover_the_time_since_they_were_last_logged():
    series = Series(every_seconds=4)
    series.points(Started(0, 0, [], {}, [{}, {}], []))
    assert series.points(progress(1, 0, 10)) == [("train/loss", 0.5, 1), ("cluster/world_size", 2, 1)]
    series.points(progress(2, 0, 20))
    assert {name: value for name, value, step in series.points(progress(4, 30, 30)) if step == 4} == {
        "train/loss": 0.5,
        "cluster/world_size": 2,
        "train/samples_per_second": 5,
        "pipeline/read/wait_seconds": 2,
        "pipeline/read/wait_fraction": 0.25,
        "table/t/hit_rate": 0.75,
        "table/t/lookups_per_second": 50,
        "table/t/cache_misses": 30,
        "table/t/evictions": 3,
        "table/t/rows": 7,
        "table/t/ssd_read_bytes": 11,
        "table/t/ssd_write_bytes": 13,
    }


def test_credentials_are_not_params():
    params = params_of(config_with(["t"], "mlflow.tracking_uri=postgresql://me:hunter2@db/runs?key=secret"))
    assert params["mlflow.tracking_uri"] == "postgresql://db/runs"


def test_metrics_wait_for_a_server_that_is_away_and_arrive_once(tmp_path, caplog):
    names = ["<script>", "../..", ".", "a/b", "a_b", "ü" * 300, *(f"t{i}" for i in range(150))]
    port = free_port()
    sink = MlflowSink(config_with(names, "mlflow.every_seconds=0"), f"http://127.0.0.1:{port}", "abc")
    sink.send(progress(1200, 1, 1, names, losses=1200))
    wait_until(lambda: "Cannot log to MLflow" in caplog.text)
    with mlflow_server(tmp_path, port) as uri:
        sink.send(progress(1201, 4, 2, names))
        wait_until(lambda: sink.run_id)
        sink.close("FINISHED")
        client = MlflowClient(uri)
        run = client.get_run(sink.run_id)
        assert sorted(point.step for point in client.get_metric_history(sink.run_id, "train/loss")) == list(
            range(1, 1202)
        )
    assert run.info.status == "FINISHED"
    assert run.data.params["tables.t149.dim"] == "2"
    rates = {key: value for key, value in run.data.metrics.items() if key.endswith("/hit_rate")}
    assert rates == {f"table/{safe_name(name)}/hit_rate": pytest.approx(0.75) for name in names}
    assert len(rates) == len(names)


def test_a_server_that_never_answers_does_not_fail_the_run(caplog):
    sink = MlflowSink(config_with(["t"]), f"http://me:hunter2@127.0.0.1:{free_port()}", "abc")
    sink.send(progress(1, 1, 1))
    sink.close("FINISHED")
    assert sink.run_id is None
    assert "did not get all" in caplog.text
    assert "hunter2" not in caplog.text


def test_two_restarts_give_one_run_with_each_step_logged_once(tmp_path):
    uri, summary = f"sqlite:///{tmp_path}/mlflow.db", Summary(9, 90, 0.5, 1, {"auc": 0.7}, 2, [2, 1, 3], {})

    def attempt(sink, start, stop, workers):
        sink.send(Started(start, 10 * start, [0.5] * start, {}, [{}] * workers, []))
        for step in range(start + 1, stop + 1):
            sink.send(progress(step, step, step))

    first = MlflowSink(config_with(["t"], "mlflow.every_seconds=0"), uri, "abc")
    attempt(first, 0, 4, workers=2)
    attempt(first, 2, 5, workers=1)
    first.close("KILLED")
    # Steps 6 and 7 reached a checkpoint, but not MLflow.
    for _ in range(2):
        later = MlflowSink(config_with(["t"], "mlflow.every_seconds=0", "train.epochs=3"), uri, "abc")
        attempt(later, 7, 9, workers=3)
        later.send(summary)
        later.close("FINISHED")

    client = MlflowClient(uri)
    (run,) = client.search_runs([client.get_experiment_by_name("embank").experiment_id])

    def history(name):
        return sorted((point.step, point.value) for point in client.get_metric_history(run.info.run_id, name))

    assert history("train/loss") == [(step, 0.5) for step in range(1, 10)]
    assert history("cluster/world_size") == [(1, 2), (2, 2), (3, 2), (4, 2), (5, 1), (8, 3), (9, 3)]
    assert history("eval/auc") == [(9, 0.7)]
    assert (run.info.status, run.data.params["train.epochs"], run.data.tags["train.epochs"]) == ("FINISHED", "1", "3")
