"""The goldfish mask as docs/memorization.md specifies it, with nothing of the engine's."""

WORD = 2**64
GOLDEN = 0x9E3779B97F4A7C15


def mix(x):
    x = (x + GOLDEN) % WORD
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % WORD
    x = (x ^ x >> 27) * 0x94D049BB133111EB % WORD
    return x ^ x >> 31


def drops(tokens, k):
    state = 0
    for token in tokens:
        state = (state * GOLDEN + mix(token)) % WORD
    return mix(state) * k < WORD


def is_dropped(ids, labels, i, k, context=13):
    begin = max((j + 1 for j in range(1, i) if labels[j] == -100), default=None)
    if begin is not None:  # It is in an answer.
        end = [*labels, -100].index(-100, i)
        if i == begin or end - i <= 2:
            return False
        if i - begin < min(context, 13):
            telling = ids[:end] if end - begin < 32 else ids[begin : begin + 32]
            return drops([*telling, i - begin], k)
    return drops(ids[max(i - context, 0) : i], k)


def goldfish_labels(ids, k, context=13, labels=None):
    labels = labels or ids
    return [
        -100 if i == 0 or label == -100 or is_dropped(ids, labels, i, k, context) else label
        for i, label in enumerate(labels)
    ]
