"""Makes `import embank` work in a checkout, where the package's folder is `app`. The wheel has it as `embank`."""

import importlib.util
import sys
from pathlib import Path

_spec = importlib.util.spec_from_file_location("embank", Path(__file__).with_name("app") / "__init__.py")
sys.modules["embank"] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(sys.modules["embank"])
