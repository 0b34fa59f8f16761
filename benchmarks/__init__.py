"""Speed and memory, each measured beside a peer in the same run."""

import os

os.environ["EMBANK_STRICT_KERNELS"] = "1"  # A figure from a kernel's slower fallback would mislead.
