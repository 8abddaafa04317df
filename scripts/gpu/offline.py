"""Compiling a sweep's training program for an H100 that is not there, and counting what it would launch."""

import importlib.util
import re
import time
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxpomdp._fast import kernel_check, launching, loop
from jaxpomdp.checks.extras import optional
from jaxpomdp.sweeps.planning import programs
from jaxpomdp.sweeps.planning.plan import Plan

# XLA's description of a card, with NVIDIA's public figures for the H100 SXM.
H100 = """platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3"
gpu_device_info {
  cuda_compute_capability { major: 9 } core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
  l2_cache_size: 52428800 memory_bandwidth: 3352000000000 device_memory_size: 85000000000
}"""
# Instructions that only name buffers.
FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all", "opt-barrier", "async-done"}
INSTRUCTION = re.compile(r"^\s+(?:ROOT )?%?[\w.-]+ = .*?[\])}] ([a-z-]+)\((.*)$", re.MULTILINE)


class Cost(NamedTuple):
    launches: float  # Of kernels and copies. Those within a CUDA graph count too.
    waits: float  # For the host, to choose a branch or to end a loop of unknown length.


def counted(hlo: str, blocks: int, trips: list[int]) -> Cost:
    """Per block, from XLA's optimised program. `trips` are those of its outermost loops of unknown length, in order."""
    bodies = {
        match[2]: match[3] for match in re.finditer(r"^(ENTRY )?%?([\w.-]+) \(.*?\{\n((?s:.*?))^\}", hlo, re.MULTILINE)
    }
    unknown = iter(trips)

    def cost(name: str) -> np.ndarray:
        total = np.zeros(2)
        for opcode, rest in INSTRUCTION.findall(bodies[name]):
            called = dict(re.findall(r"(body|condition|to_apply|calls)=%?([\w.-]+)", rest))
            if opcode == "while" and (known := re.search(r'known_trip_count":\{"n":"(\d+)"', rest)):
                total += int(known[1]) * cost(called["body"])
            elif opcode == "while":  # One within another is counted as a single turn, which is the least.
                total += next(unknown, 1) * (cost(called["body"]) + cost(called["condition"]) + (0, 1))
            elif opcode == "conditional":
                branches = re.findall(r"%([\w.-]+)", rest.partition("computation")[2].partition("metadata")[0])
                total += np.max([cost(branch) for branch in branches], axis=0) + (0, 1)
            elif opcode == "call":
                total += cost(called["to_apply"])
            elif opcode not in FREE:
                total += (1, 0)
        return total

    return Cost(*cost(re.findall(r"^ENTRY %?([\w.-]+)", hlo, re.MULTILINE)[0]) / blocks)


def toolkit() -> Path:
    """Where pip has put the assembler and libdevice."""
    optional("jax_plugins.xla_cuda13", "cuda")
    spec: Any = importlib.util.find_spec("nvidia")
    return next(Path(folder) / "cu13" for folder in spec.submodule_search_locations if (Path(folder) / "cu13").exists())


def _timed(lowered: Any) -> tuple[Any, float]:
    """The compiled program, and the seconds that it took."""
    options, started = {"xla_gpu_cuda_data_dir": str(toolkit())}, time.perf_counter()
    return lowered.compile(options), time.perf_counter() - started


def figures(plan: Plan) -> dict[str, float]:
    toolkit()  # This loads the plugin, or says what to install.
    [device] = topologies.get_topology_desc(platform="cuda", topology="1x1x1", target_config=H100).devices
    learners, layout = plan.grid.size, plan.layout._replace(devices=(device,))

    def shapes(tree: Any, lanes: bool) -> Any:
        def shape(leaf: Any) -> jax.ShapeDtypeStruct:
            shape = (*leaf.shape[:-1], learners) if lanes else leaf.shape
            return jax.ShapeDtypeStruct(
                shape, leaf.dtype, sharding=NamedSharding(Mesh([device], "card"), PartitionSpec())
            )

        return jax.tree.map(shape, tree)

    advance: Any = programs.programs(plan.grid.kinds, layout, plan.task.environment, learners, 0).advance
    arguments = (shapes((plan.task.environment, np.int32(0)), False), *shapes((plan.example, plan.like), True))
    lowered = advance.lower(*arguments)
    # With no device, JAX cannot bind the Python function that launches the kernel. Its call stays in the program.
    lowered._lowering.compile_args["host_callbacks"] = []
    compiled, seconds = _timed(lowered)
    # A long call, so that what comes before and after its loop is next to nothing.
    size, blocks, memory = plan.block // plan.copies, 1000 * loop.KNOWN_LENGTH, compiled.memory_analysis()
    launches, waits = counted(compiled.as_text(), blocks, [blocks] if size > 1 else [blocks // loop.KNOWN_LENGTH, 0])
    found = {"launches_per_step": launches / size, "waits_per_block": waits, "compile_seconds": seconds}
    found["device_megabytes"] = (memory.argument_size_in_bytes + memory.temp_size_in_bytes) / 1e6
    if layout.name == "fused":
        check = kernel_check.posed.lower(
            *shapes((plan.task.environment, kernel_check.random_case(plan.task.environment)), False), size
        )
        found["check_seconds"], report = _timed(check)[1], launching.for_cuda(check.out_info[0].sizes, "90")[1]
        found["registers"] = int(re.findall(r"Used (\d+) registers", report)[0])
        found["spilled_bytes"] = sum(map(int, re.findall(r"(\d+) bytes (?:spill|stack)", report)))
    return found
