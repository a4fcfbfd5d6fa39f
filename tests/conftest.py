import gc
import os
import pathlib

import jax

# Compiling takes nearly all of the suite's time. These settings change only code generation.
flags = [os.environ.get("XLA_FLAGS", ""), "--xla_cpu_parallel_codegen_split_count=1"]
if jax.__version_info__ < (0, 11):  # Later versions have only the slower emitters.
    flags.append("--xla_cpu_use_fusion_emitters=false")
os.environ["XLA_FLAGS"] = " ".join(flags)
jax.config.update("jax_disable_most_optimizations", True)

# With no thread to spare, collectives on simulated devices can hang on jax 0.10.2.
os.environ.setdefault("PJRT_NPROC", "32")
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8)
jax.config.update(
    "jax_compilation_cache_dir", str(pathlib.Path(__file__).parents[1] / ".cache/jax")
)
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
# Importing Keras writes its settings to a file, and reads the user's own.
os.environ["KERAS_HOME"] = str(pathlib.Path(__file__).parents[1] / ".cache/keras")


def pytest_addoption(parser):
    parser.addoption("--draws", type=int, default=12, help="how many cases the property test draws")
    parser.addoption("--places", type=int, default=4, help="in how many the sweep puts a function")
    parser.addoption("--upgrade", action="store_true", help="turn JAX's next defaults on")


def pytest_configure(config):
    # Not `jax_scan3`, under which `jax.grad` itself fails.
    flags = ["jax_remat3", "jax_custom_vjp3", "jax_custom_jvp3", "jax_remat_barrier_no_cotangents"]
    for flag in [*flags, "jax_softmax_custom_jvp", "jax_enable_custom_prng"]:
        if config.getoption("upgrade") and flag in jax.config.values:
            jax.config.update(flag, True)


def pytest_collection_finish():
    # Tracing makes many objects, and each full collection would walk all of JAX and its caches.
    gc.freeze()
    gc.set_threshold(100_000, 50, 100)


def pytest_generate_tests(metafunc):
    for name, cost in {"draw": 1, "slow_draw": 3}.items():
        if name in metafunc.fixturenames:
            metafunc.parametrize(name, range(metafunc.config.getoption("draws") // cost))
