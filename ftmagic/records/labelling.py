"""What a teacher and the corrections did to a run's rows."""

from ftmagic.messages import Occurrences, Record

CORRECTED_WEIGHT = 4
"""How often an epoch takes a row that a person has checked, beside a teacher's rows."""


class Teaching(Record):
    teacher: str
    destination: str
    """Where the rows are sent, in words."""
    form: str
    """What the answers are held to, in words."""
    rows: int
    """The different prompts that need an answer."""
    examples: int = 0
    """The answered rows that the teacher is shown."""
    max_calls: int
    to_ask: int = 0
    tokens_to_send: int = 0
    """The rows that are still to be asked, and an estimate of their prompts' tokens."""
    answered: int = 0
    calls: int = 0
    tokens: int = 0
    seconds: float = 0
    """The time spent waiting for replies. These three include earlier runs' calls."""
    unanswered: dict[str, list[str]] = {}
    """The places of the rows that are left out, by the reason."""
    over_the_limit: int = 0
    tried: list[tuple[str, str]] = []
    """In a check, some prompts with their answers."""


class Correcting(Record):
    kept: int = 0
    changed: int = 0
    dropped: int = 0
    added: int = 0
    sampled: int = 0
    """The rows of the random sample, where that is the evaluation set."""
    unmatched: Occurrences = Occurrences()
    """Corrections whose prompt no row has."""
