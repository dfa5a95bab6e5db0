"""With this folder on PYTHONPATH, every Python process that imports torch gets the pretend devices."""

import pretend_cuda

pretend_cuda.install()
