"""What is recorded of a release's files, and compared with today's."""

import hashlib
import json

from safetensors import deserialize


def figures_of(out):
    steps = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    return {key: [step[key] for step in steps] for key in ("loss", "grad_norm", "lr")}


def digest_of_tensors(folder):
    """Of their names, types, shapes and bytes, in whatever order the file has them."""
    (file,) = folder.glob("*.safetensors")
    digest = hashlib.sha256()
    for name, tensor in sorted(deserialize(file.read_bytes())):
        digest.update(f"{name} {tensor['dtype']} {tensor['shape']}".encode() + tensor["data"])
    return digest.hexdigest()
