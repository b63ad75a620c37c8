"""Records of many lengths with masked prompts, and what `transformers` learns from them."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

import torch

from reference import OPTIONS, VARIANTS, make_model, make_records, train_reference

IGNORED = -100


def masked_loss(model, records):
    targets = sum(label != IGNORED for record in records for label in record["labels"][1:])
    return sum(
        model(
            torch.tensor([record["input_ids"]]),
            labels=torch.tensor([record["labels"]]),
            num_items_in_batch=targets,
            use_cache=False,
        ).loss
        for record in records
    )


@dataclass
class RaggedCase:
    """Each record takes over half of a row, and so has one to itself."""

    model: Path
    data: Path
    records: list[dict]

    @classmethod
    def make(cls, folder, variant, rows, seq_len=OPTIONS["seq_len"], **settings):
        generator = random.Random(rows)
        lengths = [generator.randint(seq_len // 2 + 1, seq_len) for _ in range(rows)]
        records = []
        for ids in make_records(lengths):
            first = generator.randint(1, len(ids) - 4)
            labels = [IGNORED] * first + ids[first:]
            labels[generator.choice([-1, -2])] = IGNORED
            records.append({"input_ids": ids, "labels": labels})
        data = folder / "data.jsonl"
        data.write_text("".join(json.dumps(record) + "\n" for record in records))
        return cls(make_model(folder / "model", VARIANTS[variant] | settings), data, records)

    def reference(self, batch_size):
        """Of one epoch, whose last step may be short."""
        starts = range(0, len(self.records), batch_size)
        batches = [self.records[start : start + batch_size] for start in starts]
        return train_reference(self.model, batches, OPTIONS | {"steps": len(batches)}, masked_loss)


ONE_EPOCH = {name: value for name, value in OPTIONS.items() if name != "steps"} | {"epochs": 1}
