import os
import tempfile

# One compilation cache for the whole test run, shared with the commands that the tests start.
os.environ.setdefault("JAXPOMDP_TEST_CACHE", tempfile.mkdtemp(prefix="jaxpomdp-tests-"))
os.environ["XDG_CACHE_HOME"] = os.environ["JAXPOMDP_TEST_CACHE"]
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # On a GPU, several processes share it.
os.environ["MPLBACKEND"] = "agg"

import jax
from hypothesis import settings

jax.config.update("jax_compilation_cache_dir", os.path.join(os.environ["JAXPOMDP_TEST_CACHE"], "library"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


def pytest_unconfigure(config):
    import shutil

    if not hasattr(config, "workerinput"):
        shutil.rmtree(os.environ["JAXPOMDP_TEST_CACHE"], ignore_errors=True)


def pytest_collection_modifyitems(items):
    for item in items:
        if not (item.get_closest_marker("long") or item.get_closest_marker("slow")):
            item.add_marker("quick")
