"""The adapter behind `patch_ltn`.

Only `patch`, `finder`, `swaps`, `edits` and `digests` may be imported before LTNtorch is found.
"""
