"""The hardware and versions that a figure was measured on."""

import os
import platform
import re
from importlib import metadata
from pathlib import Path

import torch


def default_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def hardware_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    name = model.group(1) if model else platform.machine()
    return f"{name}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"


def free_bytes(device: torch.device) -> int:
    """What this process could still allocate. On a GPU that includes the blocks that PyTorch has cached."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return 1024 * int(re.findall(r"MemAvailable:\s*(\d+) kB", Path("/proc/meminfo").read_text())[0])


def environment(device: torch.device) -> dict[str, str]:
    """What belongs in every result row."""
    facts = {
        "hardware": hardware_name(device),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "triton": metadata.version("triton"),
    }
    if device.type == "cuda":
        return facts | {"cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version())}
    return facts | {"huge_pages": os.environ.get("THP_MEM_ALLOC_ENABLE", "0")}
