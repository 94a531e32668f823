"""How much memory a device has."""

from contextlib import suppress
from pathlib import Path

import jax


def device_memory(device: jax.Device) -> int:
    """The bytes that a device offers. CPU devices divide the host's between them."""
    stats = device.memory_stats()
    if stats and "bytes_limit" in stats:
        return stats["bytes_limit"]
    import psutil

    return min([psutil.virtual_memory().total, *cgroup_limits()]) // jax.local_device_count(device.platform)


def cgroup_limits(root: Path = Path("/")) -> list[int]:
    """The limits that a container or a Slurm job sets. One on any group above this process's binds it too."""
    limits = []
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            # Version 2 has one hierarchy with no name. Version 1 has one for memory.
            if controllers and "memory" not in controllers.split(","):
                continue
            mount, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
            relative = Path(group.lstrip("/"))
            for above in (relative, *relative.parents):
                # A group may be out of sight inside a container, or have the limit "max".
                with suppress(OSError, ValueError):
                    limits.append(int((root / "sys/fs/cgroup" / mount / above / name).read_text()))
    return limits


def show_bytes(count: float) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**28 else f"{count / 2**20:.3g} MiB"
