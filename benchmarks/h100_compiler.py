"""Compiles a jitted function for an H100 without a GPU, and lists the kernels of the result.

This requires JAX's CUDA plugin and NVIDIA's libraries, but no driver. The program is XLA's
optimized one without autotuning, so matrix products go to cuBLAS. cuDNN's fused attention does
not compile this way.
"""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies

TARGET_CONFIG = """
gpu_device_info {
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 registers_per_core_limit: 65536 registers_per_block_limit: 65536
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 device_memory_size: 84942979072
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  driver_version: "13.0.0" runtime_version: "13.2.0" dnn_version: "9.23.0"
}
platform_name: "CUDA" dnn_version_info { major: 9 minor: 23 }
device_description_str: "NVIDIA H100 80GB HBM3"
"""
COMPILER_OPTIONS = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}

_FREE_OPCODES = {"parameter", "bitcast", "get-tuple-element", "tuple", "constant", "opt-barrier"}
_SLICING_OPCODES = {"slice", "dynamic-slice", "gather", "bitcast"}
_CATEGORIES = ("custom-call", "scatter", "reduce-window", "reduce", "gather", "transpose")
_INSTRUCTION = re.compile(r"\s*(?:ROOT )?%(\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(.*)")


class Instruction(NamedTuple):
    """One line of HLO text."""

    name: str
    shape: str
    opcode: str
    operands: list[str]
    attributes: str

    @property
    def byte_count(self) -> int:
        """The size of the result, without the `s8` workspaces of library calls."""
        return sum(
            int(re.sub(r"\D", "", dtype) or 8) // 8 * math.prod(map(int, re.findall(r"\d+", shape)))
            for dtype, shape in re.findall(r"\b(pred|bf16|[fsu]\d+)\[([\d,]*)\]", self.shape)
            if dtype != "s8"
        )


class Kernel(NamedTuple):
    """One kernel launch, and the bytes that it reads and writes."""

    category: str
    traffic_bytes: int
    instruction: Instruction


type Computation = dict[str, Instruction]


def compile_for_h100(jitted: Any, *arguments: Any) -> jax.stages.Compiled:
    """Compiles `jitted` for `arguments`, whose leaves are arrays or `ShapeDtypeStruct`s."""
    topology = topologies.get_topology_desc(
        "h100", "cuda", target_config=TARGET_CONFIG, topology="1x1x1"
    )
    mesh = jax.sharding.Mesh(topology.devices, ("device",))
    sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
        jax.eval_shape(lambda *values: values, *arguments),
    )
    return jitted.lower(*shapes).compile(compiler_options=COMPILER_OPTIONS)


def list_kernels(hlo_text: str) -> list[Kernel]:
    """Returns the kernels of an optimized program. A loop's body counts once per iteration."""
    return list(_iterate_kernels(_parse_computations(hlo_text), "ENTRY"))


def _parse_computations(hlo_text: str) -> dict[str, Computation]:
    computations: dict[str, Computation] = {}
    for line in hlo_text.splitlines():
        if header := re.match(r"(ENTRY)|%(\S+) \(", line):
            current = computations.setdefault(header[1] or header[2], {})
        elif match := _INSTRUCTION.match(line):
            name, shape, opcode, operands, attributes = match.groups()
            operands = re.findall(r"%([\w.-]+)", operands)
            current[name] = Instruction(name, shape, opcode, operands, attributes)
    return computations


def _iterate_kernels(computations: dict[str, Computation], name: str) -> Iterator[Kernel]:
    computation = computations[name]
    for instruction in computation.values():
        if instruction.opcode in _FREE_OPCODES:
            continue
        callee = re.search(r"(?:calls|body)=%([\w.-]+)", instruction.attributes)
        if instruction.opcode == "while":
            trip_count = re.search(r'"known_trip_count":\{"n":"(\d+)"', instruction.attributes)
            iteration = list(_iterate_kernels(computations, callee[1]))
            yield from iteration * (int(trip_count[1]) if trip_count else 1)
            continue
        body = computations[callee[1]] if callee else {}
        if body:
            parameters = (x for x in body.values() if x.opcode == "parameter")
            read_bytes = sum(_count_read_bytes(x, body) for x in parameters)
        else:
            read_bytes = sum(computation[operand].byte_count for operand in instruction.operands)
        category = _get_category(instruction, body)
        yield Kernel(category, read_bytes + instruction.byte_count, instruction)


def _count_read_bytes(value: Instruction, body: Computation) -> int:
    """Returns the bytes of `value` that a fusion reads: fewer than all if it only slices it."""
    users = [x for x in body.values() if value.name in x.operands]
    if not users or any(x.opcode not in _SLICING_OPCODES for x in users):
        return value.byte_count
    reads = (_count_read_bytes(x, body) if x.opcode == "bitcast" else x.byte_count for x in users)
    return min(sum(reads), value.byte_count)


def _get_category(instruction: Instruction, body: Computation) -> str:
    opcodes = {x.opcode for x in (instruction, *body.values())}
    if "convolution" in opcodes or "cudnn$conv" in instruction.attributes:
        return "convolution"
    if "dot" in opcodes or "cublas" in instruction.attributes:
        return "matmul"
    return next((x for x in _CATEGORIES if x in opcodes), "elementwise")
