#!/usr/bin/env python3
"""Runs opweave's GPU tests and measurements, goes on past a failure, and writes one report.

It needs Python, torch and NVIDIA's driver. Ranks get a GPU each if there are enough, and otherwise
share the first. The exit code is 0 if every case has passed, whatever the times are.
"""

import argparse
import json
import os
import resource
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jobs
from jobs import HERE, Result, on_ranks, one_process

BINARY = HERE / "opweave-gpu-test"
# By the number of ranks: the functions of `cases`.
CASES = {
    2: [
        *("slow_kernels", "reductions", "tied_weights", "two_copies", "bfloat16", "autocast"),
        *("recorded_kernels", "measured", "full_memory", "compiled_block", "killed_peer"),
    ],
    3: ["three_stages", "three_copies"],
    4: ["copies_of_a_pipeline"],
}
MEASURES = ["round_trip", "all_reduce", "transformer_step"]
MODES = {"blocking": "0", "ahead": "4"}
# The second by which each part must be over. What one does not use goes to the next.
ENDS = {"rust": 120, "python": 350, "speed": 465}
DESCRIBE = """
import json, re, sys, torch, opweave
gpus = [torch.cuda.get_device_name(one) for one in range(torch.cuda.device_count())]
nccl = re.findall(r"/.*/libnccl\\.so.*", open("/proc/self/maps").read())
versions = f"Python {sys.version.split()[0]}, torch {torch.__version__}"
print("found", json.dumps([versions, gpus, nccl[:1]]))
"""


class Report:
    """Written anew after each result, so that it is whole whenever the run is cut short."""

    def __init__(self, path):
        self.path, self.head, self.results = path, [], []

    def add(self, result):
        self.results.append(result)
        print(f"{result.name}: {result.failure or 'ok'} ({result.seconds:.1f} s)", flush=True)
        self.path.write_text(self.text())

    def failures(self):
        return [result for result in self.results if result.failure]

    def text(self):
        passed = len(self.results) - len(self.failures())
        lines = ["# opweave's GPU tests", "", *self.head, ""]
        lines += [f"{passed} of {len(self.results)} passed.", ""]
        lines += ["| Case | Result | Seconds |", "| --- | --- | --- |"]
        for name, failure, seconds, value, _ in self.results:
            good = f"ok, with {value}" if isinstance(value, str) else "ok"
            lines.append(
                f"| {name} | {f'FAILED: {failure}' if failure else good} | {seconds:.1f} |"
            )
        lines += ["", "| Measure | Mode | opweave, ms | PyTorch, ms | Ratio | Target | Met |"]
        lines.append("| --- " * 7 + "|")
        for result in self.results:
            for what, ours, theirs in result.value if isinstance(result.value, list) else ():
                target, ratio = 1 if what.startswith("step") else 1.05, ours / theirs
                cells = [what, result.name.split("::")[1], f"{ours * 1e3:.3f}"]
                cells += [f"{theirs * 1e3:.3f}", f"{ratio:.2f}", f"under {target}"]
                met = "no GPU" if cells[1] == "emulated" else "yes" if ratio < target else "no"
                lines.append(f"| {' | '.join(cells)} | {met} |")
        for result in self.failures():
            lines += ["", f"## {result.name}", "", "```text", result.log or result.failure, "```"]
        return "\n".join(lines) + "\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="run the cases whose names contain one of these")
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"), metavar="FILE")
    parser.add_argument("--cpu", action="store_true", help="check the Python cases without a GPU")
    parser.add_argument("--no-deadline", action="store_true", help="allow more than 8 minutes")
    args = parser.parse_args()
    start, report = time.monotonic(), Report(args.report)
    ends = {part: float("inf") if args.no_deadline else start + end for part, end in ENDS.items()}
    try:
        args.report.write_text("")
    except OSError as error:
        parser.error(f"cannot write the report: {error}")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if args.no_deadline:
        jobs.LIMIT *= 10
    run(args, ends, report)
    if len(report.results) == 1 and not report.failures():
        report.add(Result("cases", f"no name contains any of {args.only}"))
    took, failed = time.monotonic() - start, len(report.failures())
    print(f"{failed} of {len(report.results)} failed, in {took:.0f} s: see {args.report}")
    return bool(failed)


def run(args, ends, report):
    def is_wanted(name):
        return not args.only or any(part in name for part in args.only)

    env = {"NCCL_DEBUG": "WARN", "OMP_NUM_THREADS": "1", **os.environ}
    env |= {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
    env["OPWEAVE_NCCL"] = "emulate" if args.cpu else ""
    # The package lies beside this file, with nothing installed.
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(HERE), env.get("PYTHONPATH")]))
    machine = one_process("machine", [sys.executable, "-c", DESCRIBE], env, ends["rust"])
    if machine.failure:
        return report.add(machine)
    versions, gpus, nccl = json.loads(machine.log.rpartition("found ")[2].splitlines()[0])
    report.head += [f"{versions}. GPUs: {', '.join(gpus) or 'none'}. NCCL: {''.join(nccl)}", ""]
    if args.cpu:
        report.head.append(
            "**This ran on the CPU, with NCCL emulated. It shows nothing of a GPU.**"
        )
    elif not gpus:
        return report.add(machine._replace(failure="torch finds no GPU", log=""))
    elif len(gpus) == 1:
        report.head.append("The ranks took turns on one GPU, over loopback: no NVLink, no overlap.")
    report.add(machine)

    if not args.cpu:
        # The binary would prefer the system's NCCL to torch's.
        own = {"OPWEAVE_NCCL_LIBRARY": "".join(nccl)} | env
        for result in rust(is_wanted, own, ends["rust"]):
            report.add(result)
    modes = {"emulated": "0"} if args.cpu else MODES
    parts = [("python", "cases", CASES), ("speed", "speed", {2: MEASURES})]
    for part, module, by_ranks in parts:
        for ranks, names in by_ranks.items():
            for mode, bound in modes.items():
                wanted = [name for name in names if is_wanted(f"{part}::{mode}::{name}")]
                own = env | {"OPWEAVE_NCCL_RUN_AHEAD": bound}
                for result in on_ranks(module, wanted, ranks, len(gpus), own, ends[part]):
                    report.add(result._replace(name=f"{part}::{mode}::{result.name}"))


def rust(is_wanted, env, deadline):
    listed = one_process("gpu::list", [BINARY, "--list"], env, deadline)
    if listed.failure:
        yield listed
    names = [line.removesuffix(": test") for line in listed.log.splitlines() if "gpu::" in line]

    def one(name):
        return one_process(name, [BINARY, "--exact", name], env, deadline)

    # Most of a case's time is the start of CUDA and NCCL.
    with ThreadPoolExecutor(2) as pool:
        yield from pool.map(one, filter(is_wanted, names))


if __name__ == "__main__":
    sys.exit(main())
