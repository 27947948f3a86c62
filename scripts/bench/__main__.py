import argparse
import platform
import re
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from gepard_train import console, files
from gepard_train.errors import install_command

TASKS = ("lora", "pretrain", "rollouts", "loader", "dataset")


def _processor() -> str:
    described = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").is_file() else ""
    return next(iter(re.findall(r"model name\s*: (.*)", described)), platform.processor())


def _line(task: str, found: dict[str, Any]) -> str:
    def side(one: dict[str, Any]) -> str:
        return (
            "{frames_per_second:,.0f} frames/s, {utilisation:.0%} of the matrix rate, {peak_memory_gb:.1f} GB".format(
                **one
            )
        )

    if task == "dataset":
        return (
            "dataset: {ratio:.2f}x. Ours: {times_real_time:,.1f} times real time. A plain loop over NeMo's encode: "
            "{plain_times_real_time:,.1f}. Clips with other codes: {differing}.".format(**found)
        )
    if task == "loader":
        return f"loader: {found['frames_per_second']:,.0f} frames/s"
    return f"{task}: {found['ratio']:.2f}x. Ours: {side(found)}. Baseline: {side(found['baseline'])}."


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench", description="Our speed beside that of the published recipe.")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--repeats", type=int, choices=range(1, 100), metavar="N", default=3)
    parser.add_argument("--out", type=Path, default=Path("runs/bench/results.json"))
    arguments = parser.parse_args()
    console.quieten_libraries()
    import torch

    from bench import dataset
    from bench.contest import contest
    from bench.workload import Workload
    from gepard_train.devices import choose_device, uses_bf16

    device = choose_device()
    on_gpu = device.type == "cuda"
    sizes = (
        {"layers": 14, "clips_a_step": 128, "groups": 64} if on_gpu else {"layers": 4, "clips_a_step": 32, "groups": 24}
    )
    results: dict[str, Any] = {
        "format_version": 1,
        "device": torch.cuda.get_device_name() if on_gpu else f"{_processor()}, {torch.get_num_threads()} threads",
        "precision": "bf16" if uses_bf16(device) else "fp32",
        "torch": torch.__version__,
    } | sizes
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    if arguments.out.exists():
        arguments.out.rename(files.unused_path(arguments.out.with_stem(f"{arguments.out.stem}-earlier")))
    with tempfile.TemporaryDirectory(dir=arguments.out.parent) as folder:
        work = Workload(Path(folder), device.type, sizes["layers"], sizes["clips_a_step"], sizes["groups"])
        if set(arguments.tasks) != {"dataset"}:
            work.create()
        for task in arguments.tasks:
            if task != "dataset":
                results[task] = contest(task, work, arguments.repeats)
            elif find_spec("nemo"):
                results[task] = dataset.contest(Path(folder), device, arguments.repeats)
            else:
                print(f"dataset: skipped, since it needs NeMo. To get it, {install_command('nemo')}")
                continue
            files.write_json(arguments.out, results)
            print(_line(task, results[task]), flush=True)
    print(f"The figures are in {arguments.out}.")


if __name__ == "__main__":
    main()
