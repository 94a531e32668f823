"""How much memory a device has."""

import jax


def device_memory(device: jax.Device) -> int:
    """The bytes that a device offers. CPU devices divide the host's between them."""
    stats = device.memory_stats()
    if stats and "bytes_limit" in stats:
        return stats["bytes_limit"]
    import psutil

    return psutil.virtual_memory().total // jax.local_device_count(device.platform)


def show_bytes(count: float) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**28 else f"{count / 2**20:.3g} MiB"
