"""The rule for memory: what each stage needs, and the one refusal of a budget that is too small."""
