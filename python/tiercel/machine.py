"""What this machine and this build offer."""

from typing import Any

from tiercel import _engine
from tiercel.errors import UserError


def doctor() -> dict[str, Any]:
    """The facts that `tiercel doctor --json` prints."""
    cpu = _engine.describe_cpu()
    return {
        "version": _engine.version,
        "backends": {
            "cpu": {"built": True, "usable": True},
            "cuda": _cuda_facts(),
        },
        "cpu": {
            "model": cpu.model_name,
            "cores": _engine.usable_cores(),
            "instruction_set": cpu.instruction_set,
            "native_bf16": cpu.native_bf16,
        },
        "available_memory_bytes": _engine.available_memory_bytes(),
        "io_uring": _usable_unless(_engine.io_uring_refusal()),
        "mpi": _usable_unless(_mpi_refusal()),
    }


def describe(facts: dict[str, Any]) -> str:
    """The same facts, for people."""
    cpu = facts["cpu"]
    bf16 = "native" if cpu["native_bf16"] else "widened to fp32"
    rows = {
        "Tiercel": facts["version"],
        "CPU": f"{cpu['model']}, {cpu['cores']} usable cores",
        "Kernels": f"{cpu['instruction_set']}, bf16 {bf16}",
        "CUDA": _describe_cuda(facts["backends"]["cuda"]),
        **_describe_libraries(facts["backends"]["cuda"]),
        "Memory": f"{_engine.format_bytes(facts['available_memory_bytes'])} available",
        "io_uring": _verdict(facts["io_uring"]),
        "MPI": _verdict(facts["mpi"]),
    }
    return "\n".join(f"{name:<10}{value}" for name, value in rows.items())


def _cuda_facts() -> dict[str, Any]:
    cuda = _engine.probe_cuda()
    if not cuda.usable:
        return {"built": cuda.built, **_usable_unless(cuda.reason)}
    failure = _engine.gpu_check_failure()
    reason = failure and f"its self-check failed: {failure}"
    found = {"gpus": cuda.gpus, "model": cuda.gpu_name, "libraries": cuda.libraries}
    return {"built": True, **_usable_unless(reason), **found}


def _describe_cuda(cuda: dict[str, Any]) -> str:
    if not cuda["usable"]:
        return _verdict(cuda)
    return f"{cuda['gpus']} x {cuda['model']}, self-check passed"


def _describe_libraries(cuda: dict[str, Any]) -> dict[str, str]:
    if "libraries" not in cuda:
        return {}
    absent = {
        name: f"not in this build, so {loss}. Install it, then build and install Tiercel again"
        for name, loss in (("cuDNN", "attention is slower"), ("NCCL", "a job has one GPU"))
    }
    return {**absent, **cuda["libraries"]}


def _mpi_refusal() -> str:
    try:
        _engine.mpi_launcher()
    except UserError as error:
        return str(error)
    return ""


def _usable_unless(reason: str) -> dict[str, Any]:
    return {"usable": False, "reason": reason} if reason else {"usable": True}


def _verdict(feature: dict[str, Any]) -> str:
    return "usable" if feature["usable"] else f"not usable: {feature['reason']}"
