"""Runs timed steps in a separate process, so that running out of memory affects no other.

A worker is idle between requests, so several workers can be timed alternately on one machine.
"""

import concurrent.futures
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO, Any

type Measurement = dict[str, Any]

type StepRunner = Callable[[int], object]
"""Runs the given number of steps, and returns when they are complete."""

type Benchmark = tuple[StepRunner, Callable[[], Measurement]]
"""A step runner, and a function that describes it."""

type Sampler = Callable[[float], Measurement]
"""Times steps for about the given number of seconds. The result includes `step_seconds`."""


class WorkerError(Exception):
    """A worker process exited."""


def serve_benchmarks(prepare: Callable[..., Benchmark]) -> None:
    """The main loop of a worker: prepares each benchmark in its own thread, then times them."""
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Output of libraries must not be read as a reply.
    first, *others = json.loads(input())
    with concurrent.futures.ThreadPoolExecutor() as pool:
        futures = [pool.submit(prepare, **arguments) for arguments in others]
        benchmarks = [prepare(**first), *(future.result() for future in futures)]
    step_seconds = [_time_steps(run_steps, 1) for run_steps, _ in benchmarks]
    print("{}", file=replies)
    for index, seconds in map(json.loads, sys.stdin):
        run_steps, describe = benchmarks[index]
        step_seconds[index] = _time_steps(run_steps, max(1, round(seconds / step_seconds[index])))
        print(json.dumps(describe() | {"step_seconds": step_seconds[index]}), file=replies)


def _time_steps(run_steps: StepRunner, step_count: int) -> float:
    run_steps(1)  # After a pause, caches are cold and a virtual machine has released memory.
    start_time = time.perf_counter()
    run_steps(step_count)
    return (time.perf_counter() - start_time) / step_count


@contextlib.contextmanager
def start_worker(
    command: Sequence[str], arguments: Sequence[Mapping[str, Any]], environment: Mapping[str, str]
) -> Iterator[list[Sampler]]:
    """Starts a program that calls `serve_benchmarks`, and waits until it has warmed up.

    Yields:
        One sampler for each element of `arguments`.
    """
    pipe, variables = subprocess.PIPE, os.environ | dict(environment)
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=log, env=variables, bufsize=0
        ) as process,
    ):

        def send_request(request: object) -> Measurement:
            assert process.stdin and process.stdout
            with contextlib.suppress(BrokenPipeError):  # The missing reply reports the exit.
                process.stdin.write(json.dumps(request).encode() + b"\n")
            if reply := process.stdout.readline():
                return json.loads(reply)
            raise WorkerError(_describe_exit(process.wait(), log))

        try:
            send_request(arguments)
            yield [lambda seconds, i=i: send_request([i, seconds]) for i in range(len(arguments))]  # type: ignore[misc]
        finally:
            process.kill()


def _describe_exit(status: int, log: IO[str]) -> str:
    if status < 0:
        return f"The benchmark worker was killed by signal {-status}. It may be out of memory."
    log.seek(0)
    lines = log.read().splitlines() or [""]
    if errors := [line for line in lines if "Error: " in line]:
        return errors[-1].partition("Error: ")[2]
    return f"The benchmark worker exited with status {status}. Last line of stderr: {lines[-1]}"


def summarize_samples(samples: Sequence[Measurement], member_image_count: int) -> Measurement:
    """Returns the last sample with the median and the range of all, given the size of a step."""
    seconds = [sample["step_seconds"] for sample in samples]
    return samples[-1] | {
        "step_seconds": statistics.median(seconds),
        "member_images_per_second": member_image_count / statistics.median(seconds),
        "spread": [member_image_count / max(seconds), member_image_count / min(seconds)],
    }
