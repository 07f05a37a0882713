"""How one golden of a case differs from another, as a line of a diff."""

from goldens.model.changes import Change, describe_versions
from goldens.model.tasks import Blob
from goldens.store.manifest import Entry


def compare_entries(before: Entry, old: Blob, after: Entry, new: Blob) -> Change:
    versions = describe_versions(before.environment, after.environment)
    if before.outputs == after.outputs:
        old.read(), new.read()  # a manifest's word is worth nothing beside a damaged file
        return Change(after.case, "identical", versions=versions)
    from goldens.compare.versions import compare_goldens
    from goldens.store.golden_file import GoldenFile

    movement = compare_goldens(GoldenFile(old, before.hash, before.outputs), GoldenFile(new, after.hash, after.outputs))
    change = Change(after.case, movement.change, fails=movement.change == "changed", versions=versions)
    change.moved, change.total, change.ulps = movement.moved, movement.total, movement.ulps
    size = "" if movement.ulps is None else f", by up to {movement.ulps:g} ulps"
    moved = f"{movement.moved:,} of {movement.total:,} elements moved{size}" if movement.total else ""
    change.detail = "; ".join(filter(None, (moved, movement.detail)))
    return described(change, after, new)


def described(change: Change, entry: Entry, blob: Blob) -> Change:
    from goldens.store.golden_file import GoldenFile

    call = GoldenFile(blob, entry.hash, entry.outputs).meta.call
    change.op, change.dtype = call.op, next((spec.dtype for spec in call.tensors().values()), "")
    return change
