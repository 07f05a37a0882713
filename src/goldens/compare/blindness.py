"""The messages that say why a golden is uninformative, and how to improve its case.

A golden is uninformative ("blind" in stored names) if its error bounds are so wide that clearly wrong results
pass. sensitivity.py detects that. A result that fits such a golden is a skip, and not a pass.

``tensor`` is the golden's description of one result tensor. Its ``sight`` is the sensitivity that was measured at
recording, whose ``misses`` lists the kinds of wrong result that passed. Its ``facts`` names the arrays that are stored
for its rule.
"""

from goldens.compare import sensitivity
from goldens.compare.rules.formats import FORMATS
from goldens.model.golden import Expectation, Sensitivity

UPGRADE_ADVICE = "`goldens record` on a CPU box upgrades it, and keeps its hash"
_CAPPED_SCORE = 1.0  # release 1.0 stored this score whenever the recorded values failed their own rule


def recorded_reason(tensor: Expectation) -> str:
    """Return why ``tensor`` was marked uninformative at recording, with a remedy. Return "" if it was not marked.

    The cause is inferred from the tensor's rule and from the keys of its stored arrays.
    """
    if not (tensor.sight and tensor.sight.is_blind):
        return ""
    if sensitivity.COARSE in tensor.sight.misses:  # half-precision steps made the budget too wide
        passed_error = sensitivity.max_missed_error(tensor.dtype)
        return (
            f"the golden is uninformative: it passes {tensor.name} {passed_error:.0%} off, since the "
            "CPU's own steps in half precision lose that much; use a smaller case, or a reference in float32"
        )
    if tensor.rule == "random":
        return (
            f"the golden is uninformative: {tensor.name} shows too few random draws for a statistical test; "
            "use more elements, inputs that are not zero, probabilities further from 0 and 1, or a wider dtype"
        )
    if tensor.rule == "given":
        cause, remedy = "its tolerance is as large as its values", "narrow the tolerance, or scale the inputs up"
    elif tensor.rule == "factors" and "open" in tensor.facts:
        cause, remedy = "its matrix is not finite, or too large or small", "use finite inputs of an ordinary size"
    # Under "open", a golden stores the elements that are not judged.
    elif "open" in tensor.facts:
        cause, remedy = "PyTorch leaves its values undefined", "keep casts in range, and indices distinct"
    # "low" is stored for elements near a discontinuity, and "slack" for the keys of a sort that nearly tie.
    elif "low" in tensor.facts or "slack" in tensor.facts:
        cause, remedy = "rounding decides its values", "move the inputs away from ties and edges"
    else:
        cause, remedy = "it is mostly rounding noise", "use inputs that cancel less, a smaller case, or a wider dtype"
    return f"the golden is uninformative: it cannot tell {tensor.name} from garbage, since {cause}; {remedy}"


def reason_if_outdated(tensor: Expectation, measured: Sensitivity) -> str:
    """Return why ``tensor``, recorded under version 1 of its rule, is uninformative. Return "" if it is not.

    Such a golden stores no sensitivity, so the caller passes the one that it has ``measured``. The standard is stricter
    here, because recording again would fix the golden. The golden also counts as uninformative if it fails its own
    recorded values, if it passes integers that are all one nearer to zero, or if it is in float32 or wider and is not
    sure to catch an error of 1%.
    """
    if tensor.score == _CAPPED_SCORE:
        problem = f"version {tensor.version} of its rule does not pass the recorded {tensor.name} itself"
        return f"the golden is uninformative: {problem}; {UPGRADE_ADVICE}"
    is_coarse = sensitivity.SCALED in measured.misses and not FORMATS[tensor.dtype].is_half
    if not (measured.is_blind or is_coarse or sensitivity.INTEGER_STEP in measured.misses):
        return ""
    problem = f"under version {tensor.version} of its rule, {tensor.name} {sensitivity.describe_sensitivity(measured)}"
    return f"the golden is uninformative: {problem}; {UPGRADE_ADVICE}"


def reason_under_profiles(tensor: Expectation) -> str:
    """Return the message for a result that passes only under precision profiles that make the golden uninformative.

    A precision profile is a less accurate kernel design that the user's policy allows. It widens the error bounds.
    """
    return (
        f"the golden is uninformative under the policy's profiles: with them it cannot tell {tensor.name} from "
        "garbage, and without them the result fails; use better conditioned inputs, or narrow the profile"
    )
