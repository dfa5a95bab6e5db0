import os

# Only `make test-device` gives this process the pretend devices.
collect_ignore_glob = [] if "PRETEND_CUDA_LIBRARY" in os.environ else ["*"]
