import os

import jax

# libtpu would otherwise ask a cloud metadata server which TPU it is on, and admit one process.
os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1", ALLOW_MULTIPLE_LIBTPU_LOAD="1")

# These tests are about what the compilers do with their usual settings.
jax.config.update("jax_disable_most_optimizations", False)
jax.config.update("jax_enable_compilation_cache", False)
