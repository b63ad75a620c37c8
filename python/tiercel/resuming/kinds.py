"""What `--resume` does with each option of `train`. Every option is of exactly one kind."""

KEPT = {
    *("from_scratch", "steps", "epochs", "seq_len", "batch_size", "seed", "no_shuffle"),
    *("precision", "save_dtype", "save_every", "keep_checkpoints", "memory", "storage_timeout"),
    *("chat_template", "template_arg", "columns", "mix", "train_on", "drop"),
    *("skip_broken", "allow_truncation", "no_cache", "holdout", "eval_every"),
    *("lr", "min_lr", "warmup", "schedule", "weight_decay", "clip", "betas", "eps", "moments"),
    *("lora", "lora_alpha", "lora_targets"),
    *("goldfish", "goldfish_context", "canaries", "canary_repeats"),
}
"""In the checkpoint, which may be published and may come from a stranger. None names a place."""

PLACES = {"offload", "eval_data"}
"""In the user's own cache, and taken where they still exist."""

MACHINE = {"device", "device_memory", "threads", "ranks", "recompute"}
"""In the user's own cache, and taken on a machine with as many cores and GPUs."""

PLANNED = {"grid", "micro_batch", "group", "chunk_size"}
"""The engine tries the checkpoint's values first, and plans anew if they no longer fit."""

ONCE = {"out", "overwrite", "trace", "resume", "resume_from", "allow_changes", "time_limit"}
"""They hold for one command."""
