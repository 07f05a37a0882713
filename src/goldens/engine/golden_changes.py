"""Describes how two goldens of the same case differ, for `goldens diff` and `goldens record`.

An ``Entry`` is a golden's line in a baseline's manifest, and a ``Blob`` is its file. The code that reads HDF5 files is
imported only when it is needed, because importing it is slow.
"""

from goldens.model.changes import Change, describe_versions
from goldens.model.tasks import Blob
from goldens.store.manifest import Entry


def compare_entries(before: Entry, old: Blob, after: Entry, new: Blob) -> Change:
    """Return the change from the golden ``before`` (with the file ``old``) to ``after`` (with the file ``new``).

    The change is "identical" if the outputs are the same, "within_budget" if the old golden passes the new outputs, and
    otherwise "changed". Only "changed" is a failure. Raises ``UnusableGolden`` if a file is missing or damaged.
    """
    versions = describe_versions(before.environment, after.environment)
    if before.outputs == after.outputs:
        old.read(), new.read()  # these raise for a damaged file, which equal manifest entries would hide
        return Change(after.case, "identical", versions=versions)
    from goldens.compare.versions import compare_goldens
    from goldens.store.golden_file import GoldenFile

    movement = compare_goldens(GoldenFile(old, before.hash, before.outputs), GoldenFile(new, after.hash, after.outputs))
    change = Change(after.case, movement.change, fails=movement.change == "changed", versions=versions)
    change.moved, change.total, change.ulps = movement.moved, movement.total, movement.ulps
    size = "" if movement.ulps is None else f", by up to {movement.ulps:g} ulps"
    moved = f"{movement.moved:,} of {movement.total:,} elements moved{size}" if movement.total else ""
    change.detail = "; ".join(filter(None, (moved, movement.detail)))
    return with_op_and_dtype(change, after, new)


def with_op_and_dtype(change: Change, entry: Entry, blob: Blob) -> Change:
    """Set the ops and the dtype of ``change`` from the call in the golden file ``blob``, and return ``change``.

    The dtype is that of the call's first tensor.
    """
    from goldens.store.golden_file import GoldenFile

    call = GoldenFile(blob, entry.hash, entry.outputs).meta.call
    change.op, change.dtype = call.op, next((spec.dtype for spec in call.tensors().values()), "")
    change.inner_ops = call.programs[call.op].ops() if call.op in call.programs else ()
    return change
