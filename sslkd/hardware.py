"""What the devices can do, and how XLA is asked to compile for them."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import psutil
from jax.experimental.compilation_cache import compilation_cache

from sslkd.files import get_cache_directory

# Tuned with the layers in `sslkd.models.ops.cpu`.
CPU_COMPILER_OPTIONS: dict[str, bool | int | str] = {
    "xla_cpu_prefer_vector_width": 512,
    "xla_cpu_experimental_onednn_custom_call": True,
    # By default the members of a loop run at once, and push each other out of the caches.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    "xla_disable_hlo_passes": "cse_barrier_expander",  # Keeps optimization barriers to the end.
}


def is_cpu_backend() -> bool:
    """Whether JAX computes on the CPU."""
    return jax.default_backend() == "cpu"


def jit(function: Callable, *, ops_backend: str = "cpu", **options: Any) -> Any:
    """`jax.jit`, with the compiler options that the `cpu` backend needs to be fast on a CPU.

    Another `ops_backend` gets XLA's defaults: oneDNN aborts the process on some convolutions that
    the `cpu` backend avoids, such as those whose kernel is larger than their input.
    """
    is_tuned = is_cpu_backend() and ops_backend == "cpu"
    return jax.jit(function, compiler_options=CPU_COMPILER_OPTIONS if is_tuned else None, **options)


def resolve_dtype(name: str) -> jnp.dtype:
    """Returns the dtype for `name`. `"auto"` is bfloat16 if the hardware supports it natively."""
    if name == "auto":
        name = "bfloat16" if _has_bfloat16() else "float32"
    return jnp.dtype(name)


def resolve_backend(name: str) -> str:
    """Returns the backend of `sslkd.models.ops` for `name`. `"auto"` selects by platform."""
    if name != "auto":
        return name
    return {"cpu": "cpu", "gpu": "gpu"}.get(jax.default_backend(), "reference")


def _has_bfloat16() -> bool:
    if is_cpu_backend():
        info = Path("/proc/cpuinfo")
        return info.exists() and not {"avx512_bf16", "amx_bf16"}.isdisjoint(
            info.read_text().split()
        )
    capability = str(getattr(jax.local_devices()[0], "compute_capability", ""))
    return not capability.startswith(("5.", "6.", "7."))  # NVIDIA's GPUs before Ampere.


def get_memory_limit() -> int:
    """The memory of one device. CPU devices share the machine's, or the container's."""
    if statistics := jax.local_devices()[0].memory_stats():
        return statistics["bytes_limit"]
    cap = Path("/sys/fs/cgroup/memory.max")
    limits = (
        [int(word) for word in cap.read_text().split() if word != "max"] if cap.exists() else []
    )
    return min([psutil.virtual_memory().total, *limits]) // jax.local_device_count()


def get_peak_memory() -> int:
    """The most memory that one device has held, or on a CPU this process."""
    if statistics := jax.local_devices()[0].memory_stats():
        return statistics["peak_bytes_in_use"]
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    l2_normalize = 1 if sys.platform == "darwin" else 1024
    return l2_normalize * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def describe_devices() -> list[str]:
    """The kind of every device, of every process."""
    return [device.device_kind for device in jax.devices()]


def cache_compilations() -> None:
    """Keeps compiled programs on disk, unless the user has set up JAX's cache already."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(get_cache_directory("compiled")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
        compilation_cache.reset_cache()
