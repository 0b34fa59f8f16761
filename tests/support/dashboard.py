"""What a Ray cluster tells its users: the dashboard's API, and the metrics that Prometheus scrapes."""

import requests
from prometheus_client.parser import text_string_to_metric_families


class Dashboard:
    def __init__(self, access):
        self._url, self._metrics_port = access["RAY_API_SERVER_ADDRESS"], access["METRICS_PORT"]
        self._headers = {"Authorization": f"Bearer {access['RAY_AUTH_TOKEN']}"}

    def call(self, path, method="GET", **body):
        answer = requests.request(
            method, f"{self._url}/api/{path}", headers=self._headers, json=body or None, timeout=90
        )
        assert answer.ok, answer.text
        return answer.json()

    def job(self, name):
        return self.call(f"jobs/{name}")

    def log(self, name):
        return self.call(f"jobs/{name}/logs")["logs"]

    def train_run(self):
        """The latest."""
        return self.call("train/v2/runs/v1")["train_runs"][0]

    def actors(self):
        listed = self.call("v0/actors?detail=1")["data"]["result"]["result"]
        return {actor["name"]: actor for actor in listed if actor["state"] == "ALIVE"}

    def scrape(self, run):
        """Embank's values, by name and by the table or the stage."""
        families = text_string_to_metric_families(
            requests.get(f"http://127.0.0.1:{self._metrics_port}/metrics", headers=self._headers, timeout=90).text
        )
        return {
            (sample.name, sample.labels.get("table") or sample.labels.get("stage")): sample.value
            for family in families
            for sample in family.samples
            if sample.labels.get("run") == run
        }
