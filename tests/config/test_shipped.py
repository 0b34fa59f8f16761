"""Every file in configs/ loads, in whatever is to read it."""

import hashlib
import itertools
import json
import os
import shlex
import tomllib
from pathlib import Path

import jsonschema
import pytest
import yaml

from app.config import load_config
from tests.support.servers import ROOT

CONFIGS = ROOT / "configs"
NOT_RUNS = {"runtime_env.yaml", "rayjob.yaml", "grafana.json"}


def read(name):
    return yaml.safe_load((CONFIGS / name).read_text())


@pytest.mark.parametrize("name", sorted({path.name for path in CONFIGS.iterdir()} - NOT_RUNS))
def test_a_run_s_config_loads(name):
    assert load_config(CONFIGS / name).tables


def test_ray_takes_the_runtime_environments():
    from ray.runtime_env import RuntimeEnv

    for fields in (read("runtime_env.yaml"), yaml.safe_load(read("rayjob.yaml")["spec"]["runtimeEnvYAML"])):
        assert fields.keys() <= RuntimeEnv.known_fields
        assert int(RuntimeEnv(**fields).env_vars()["RAY_JOB_STOP_WAIT_TIME_S"]) > 3


def test_the_runtime_environment_changes_with_the_dependencies():
    """Ray installs again only when the text of the `pip` list has changed."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needs = [project["dependencies"], *(project["optional-dependencies"][extra] for extra in ("cpu", "gpu"))]
    digest = hashlib.sha256(json.dumps(needs).encode()).hexdigest()[:8]
    (line,) = read("runtime_env.yaml")["pip"]
    assert line.endswith(f" # dependencies {digest}"), f"put {digest} in configs/runtime_env.yaml"


def test_the_ray_job_s_command_asks_for_what_its_cluster_has():
    spec = read("rayjob.yaml")["spec"]
    _, _, path, *overrides = shlex.split(spec["entrypoint"])
    config = load_config(ROOT / Path(path).relative_to("/embank"), overrides)
    shards, trainers = spec["rayClusterSpec"]["workerGroupSpecs"]
    assert config.cluster.workers == [trainers["minReplicas"], trainers["maxReplicas"]]
    assert config.cluster.shard_actors == shards["minReplicas"]
    assert config.cluster.shard_resources.keys() - {"CPU"} == shards["resources"].keys()
    assert config.storage.dir == shards["template"]["spec"]["containers"][0]["volumeMounts"][0]["mountPath"]


def test_the_ray_job_starts_with_the_fewest_trainers_and_can_grow():
    """KubeRay submits a job once every group has `replicas` running pods, and only an autoscaler adds more."""
    cluster = read("rayjob.yaml")["spec"]["rayClusterSpec"]
    assert all(group["replicas"] == group["minReplicas"] for group in cluster["workerGroupSpecs"])
    assert cluster["enableInTreeAutoscaling"]


@pytest.mark.skipif("KUBERAY_CRD" not in os.environ, reason="needs KUBERAY_CRD, the path of ray.io_rayjobs.yaml")
def test_the_ray_job_fits_kuberay_s_schema():
    def closed(schema):
        """Kubernetes would drop a misspelt key without a word."""
        if not isinstance(schema, dict):
            return schema
        strict = {"additionalProperties": False} if schema.get("type") == "object" and "properties" in schema else {}
        return {key: closed(value) for key, value in schema.items()} | strict

    job, versions = read("rayjob.yaml"), yaml.safe_load(Path(os.environ["KUBERAY_CRD"]).read_text())["spec"]["versions"]
    (schema,) = [closed(v["schema"]["openAPIV3Schema"]) for v in versions if f"ray.io/{v['name']}" == job["apiVersion"]]
    jsonschema.Draft4Validator(schema).validate(job)
    job["spec"]["rayClusterSpec"]["workerGroupSpecs"][0]["template"]["spec"]["volumez"] = []
    assert not jsonschema.Draft4Validator(schema).is_valid(job)


def test_the_grafana_dashboard_s_panels_do_not_overlap():
    boxes = [panel["gridPos"] for panel in json.loads((CONFIGS / "grafana.json").read_text())["panels"]]
    cells = [
        cell
        for box in boxes
        for cell in itertools.product(range(box["x"], box["x"] + box["w"]), range(box["y"], box["y"] + box["h"]))
    ]
    assert len(cells) == len(set(cells)) == 24 * max(box["y"] + box["h"] for box in boxes)
