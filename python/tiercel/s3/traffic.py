"""What a run will send to S3, in words."""

import math

from tiercel._engine import format_bytes

CHARGES = "providers charge for requests, for storage, and for data that leaves their network"


def describe_traffic(
    path: str, write_bytes: float, write_requests: float, read_bytes: float, read_requests: float
) -> list[str]:
    return [
        f"{path}: over the run, about {_moved(write_bytes, write_requests)} sent,",
        f"and {_moved(read_bytes, read_requests)} fetched",
        CHARGES,
    ]


def _moved(size_bytes: float, requests: float) -> str:
    return f"{format_bytes(int(min(size_bytes, 2**62)))} in {math.ceil(requests):,} requests"
