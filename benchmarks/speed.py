"""Time pmle against the specialists. Every contender runs in fresh processes, one at a time.

    python benchmarks/speed.py [NAME ...] [--quick] [--device gpu] [--json results.json]

A peer that is not installed (see the extra `bench`) is left out. Memory is read on Linux only.
"""

import argparse
import importlib.metadata
import json
import os
import platform
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from tabulate import tabulate
from workloads import WORKLOADS

WARM_SECONDS = 2.0
# pmle must reach the peer's log-likelihood; the peer may stop a little short of pmle's.
SAME = (-1e-3, 0.1)
USES = "profile", "posterior", "predict", "save"


def megabytes(field):
    status = Path("/proc/self/status")
    lines = status.read_text().splitlines() if status.exists() else []
    return next((int(line.split()[1]) / 1024 for line in lines if line.startswith(field)), np.nan)


def measure(name, contender, share):
    """One process's figures. Memory is the peak beyond the data and the imported libraries."""
    workload = WORKLOADS[name]
    data = workload.data(np.random.default_rng(0), share)
    run = workload.contenders[contender](data)
    if sys.platform == "linux":
        Path("/proc/self/clear_refs").write_text("5")  # forget the peak from making the data
    before, times = megabytes("VmRSS"), []
    while len(times) < 2 or (sum(times[1:]) < WARM_SECONDS and workload.measure == "warm"):
        began = time.perf_counter()
        reached = run()
        times.append(getattr(run, "seconds", time.perf_counter() - began))
    memory, times = megabytes("VmHWM") - before, np.array(times) * getattr(run, "scale", 1)
    if hasattr(run, "seconds"):  # it ran in a process of its own, whose memory is not seen here
        memory = np.nan
    found = {"first": [times[0]], "warm": times[1:].tolist(), "memory": [memory]}
    found["resident"] = [before + memory]
    for use, function in getattr(run, "uses", {}).items():
        began = time.perf_counter()
        function()
        found[use] = [time.perf_counter() - began]
    return found | {"log_likelihood": [float(reached())]}


def in_processes(name, contender, arguments):
    command = [sys.executable, __file__, name, "--contender", contender] + [
        "--quick"
    ] * arguments.quick
    environment = os.environ | {
        "JAX_PLATFORMS": {"gpu": "cuda"}.get(arguments.device, arguments.device)
    }
    runs = []
    for _ in range(1 if arguments.quick else arguments.processes):
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        if done.returncode and contender != "pmle" and "ModuleNotFoundError" in done.stderr:
            return None
        if done.returncode:
            sys.exit(f"{contender} failed on {name}:\n{done.stderr}")
        runs.append(json.loads(done.stdout.splitlines()[-1]))
    pooled = {field: [value for run in runs for value in run[field]] for field in runs[0]}
    return {
        field: dict(
            zip(
                ("low", "median", "high"),
                np.quantile(values, [0.1, 0.5, 0.9]).tolist(),
                strict=True,
            )
        )
        for field, values in pooled.items()
    }


def rows(name, results):
    workload, ours = WORKLOADS[name], results["pmle"]
    for contender, result in results.items():
        ratio = ""
        if contender != "pmle":
            ratio = f"{result[workload.measure]['median'] / ours[workload.measure]['median']:.3g}x"
            gap = ours["log_likelihood"]["median"] - result["log_likelihood"]["median"]
            if workload.same_likelihood and not SAME[0] < gap < SAME[1]:
                ratio += f" NOT COMPARABLE: {gap:+.3g}"
            elif workload.target:
                ratio += f" (target {workload.target:g}x)"
        times = [
            "{median:.3g} ({low:.3g}-{high:.3g})".format(**result[kind])
            for kind in ("first", "warm")
        ]
        memory, resident = (result[kind]["median"] for kind in ("memory", "resident"))
        yield [
            workload.title * (contender == "pmle"),
            contender,
            *times,
            "" if np.isnan(memory) else f"{memory:.0f} ({resident:.0f})",
            ratio,
        ]


def hardware(device):
    import jax

    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    processor = next(
        (line.split(": ")[1] for line in lines if "model name" in line), platform.processor()
    )
    versions = {"python": platform.python_version(), "jax": importlib.metadata.version("jax")}
    return {
        "processor": processor,
        "cores": os.cpu_count(),
        "device": jax.devices(device)[0].device_kind,
        **versions,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(WORKLOADS)}")
    parser.add_argument("--quick", action="store_true", help="a tenth of the data, one process")
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--processes", type=int, default=3)
    parser.add_argument("--json", type=Path, default=Path("benchmark.json"))
    parser.add_argument("--contender", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - WORKLOADS.keys():
        parser.error(f"no workload named {', '.join(sorted(unknown))}")
    if arguments.contender:
        print(
            json.dumps(
                measure(*arguments.names, arguments.contender, 0.1 if arguments.quick else 1)
            )
        )
        return
    results = {}
    for name in arguments.names or WORKLOADS:
        every = {who: in_processes(name, who, arguments) for who in WORKLOADS[name].contenders}
        results[name] = {who: result for who, result in every.items() if result}
        print(f"{name} done", file=sys.stderr)
    report = {"hardware": hardware(arguments.device), "quick": arguments.quick, "results": results}
    arguments.json.write_text(json.dumps(report, indent=1))
    headers = [
        "workload",
        "contender",
        "first call, s",
        "warm, s",
        "peak MB (whole process)",
        "peer's time / pmle's",
    ]
    table = [row for name, result in results.items() for row in rows(name, result)]
    print(tabulate(table, headers, "github", disable_numparse=True), end="\n\n")
    uses = [
        [name, *(result["pmle"][use]["median"] for use in USES)]
        for name, result in results.items()
        if USES[0] in result["pmle"]
    ]
    if uses:
        print(tabulate(uses, ["first call after a fit, s", *USES], "github", ".2g"), end="\n\n")
    print(report["hardware"])


if __name__ == "__main__":
    main()
