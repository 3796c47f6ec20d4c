"""A script that prints the id and the bytes of memory of each GPU that CUDA sees, as JSON.

It imports only the standard library, so that it starts quickly.
"""

import ctypes
import json
import uuid

DRIVER = "libcuda.so.1"


def list_devices() -> list[tuple[str, int]]:
    """Return the devices in CUDA's order. No context is created, so no GPU memory is used."""
    cuda = ctypes.CDLL(DRIVER)
    if cuda.cuInit(0):  # It fails when no device is visible.
        return []

    def call(function: str, *arguments: object) -> None:
        if code := getattr(cuda, function)(*arguments):
            raise RuntimeError(f"{function} returned CUDA error {code}")

    count, device, memory = ctypes.c_int(), ctypes.c_int(), ctypes.c_size_t()
    name, raw_uuid = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
    call("cuDeviceGetCount", ctypes.pointer(count))
    devices = []
    for ordinal in range(count.value):
        call("cuDeviceGet", ctypes.pointer(device), ordinal)
        call("cuDeviceGetName", name, len(name), device)
        call("cuDeviceGetUuid_v2", raw_uuid, device)
        call("cuDeviceTotalMem_v2", ctypes.pointer(memory), device)
        kind = "MIG" if b"MIG" in name.value else "GPU"
        devices.append((f"{kind}-{uuid.UUID(bytes=raw_uuid.raw)}", memory.value))
    return devices


if __name__ == "__main__":
    print(json.dumps(list_devices()))
