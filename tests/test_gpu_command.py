"""`python -m benchmarks.gpu` must work on a machine that has little besides torch."""

import json
import re
import sys
from importlib import metadata

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from benchmarks.gpu import busy_seconds
from tests.support.servers import ROOT, run_to_success

HIDING = """
import sys
from importlib.machinery import PathFinder

class Hiding(PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        return None if name in {} else super().find_spec(name, path, target)

sys.meta_path[sys.meta_path.index(PathFinder)] = Hiding
"""


def modules_beyond(*packages):
    """Return the installed modules that neither these packages nor their requirements provide."""
    wanted, kept = list(packages), {"embank"}
    installed = {canonicalize_name(each.name): each for each in metadata.distributions()}
    while wanted:
        if (name := canonicalize_name(wanted.pop())) in installed and name not in kept:
            kept.add(name)
            needs = map(Requirement, installed[name].requires or [])
            wanted += [need.name for need in needs if not need.marker or need.marker.evaluate({"extra": ""})]
    owners = metadata.packages_distributions()
    return sorted(module for module, names in owners.items() if not kept & set(map(canonicalize_name, names)))


def test_the_command_runs_on_the_cpu_with_only_torch_triton_numba_arrow_yaml_and_pytest(tmp_path):
    absent = set(modules_beyond("torch", "triton", "numba", "pyarrow", "pyyaml", "pytest")) - sys.stdlib_module_names
    assert {"ray", "mlflow", "psutil", "rich", "safetensors", "pandas", "hypothesis", "xxhash", "sklearn"} <= absent
    (tmp_path / "sitecustomize.py").write_text(HIDING.format(absent))
    command = sys.executable, "-m", "benchmarks.gpu", "--device=cpu", f"--out={tmp_path}", f"--scratch={tmp_path}"
    variables = {"PYTHONPATH": str(tmp_path), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "CUDA_VISIBLE_DEVICES": ""}
    output = run_to_success(command, ROOT, **variables)
    assert int(re.search(r"(\d+) skipped", output)[1]) > 100  # Every file loaded, and its tests found no GPU.
    rows = {name: cells.split(" | ") for name, cells in re.findall(r"^\| (.+?) \| (.+) \|$", output, re.MULTILINE)}
    assert rows["plain PyTorch"][1] == "1.00"
    assert float(rows["Embank, all cached"][3]) == 0 < float(rows["Embank, a tenth cached"][3])
    assert all(float(milliseconds) > 0 for milliseconds in rows["dense"])
    for name in ("all-cached", "a-tenth-cached"):
        events = json.loads((tmp_path / f"{name}.json").read_text())["traceEvents"]
        assert {"dense", "prefetch"} <= {event.get("name") for event in events}


def test_work_on_several_streams_at_once_counts_once_as_busy():
    spans = [("kernel", 10, 5), ("gpu_memcpy", 11, 2), ("kernel", 14, 3), ("cpu_op", 0, 99), ("kernel", 30, 1)]
    assert busy_seconds([{"cat": kind, "ts": start, "dur": length} for kind, start, length in spans]) == 8e-6
