"""What `--resume` does with each option of `train`. Every option is of exactly one kind."""

from tiercel import _engine

KEPT = {
    *_engine.kept_options,
    *("memory", "storage_timeout", "canaries", "canary_repeats"),
    *("chat_template", "template_arg", "columns", "mix", "train_on", "drop"),
    *("skip_broken", "no_cache"),
}
"""In the checkpoint, which may be published and may come from a stranger. None names a place."""

PLACES = {"offload", "eval_data"}
"""In the user's own cache, and taken where they still exist."""

MACHINE = {"device", "device_memory", "threads", "ranks", "recompute"}
"""In the user's own cache, and taken on a machine with as many cores and GPUs."""

PLANNED = {"grid", "experts", "micro_batch", "group", "chunk_size"}
"""The engine tries the checkpoint's values first, and plans anew if they no longer fit."""

ONCE = {"out", "overwrite", "trace", "resume", "resume_from", "allow_changes", "time_limit"}
"""They hold for one command."""
