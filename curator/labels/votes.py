"""Each annotator's effective vote, derived from all of their annotations."""

from collections import defaultdict
from collections.abc import Iterable
from datetime import datetime

from curator.types import SPOOF_IN_PART, VERDICTS, Annotation


def get_precedence(annotation: Annotation) -> tuple[bool, datetime]:
    """Return the sort key among one annotator's annotations: a trusted one takes precedence, then the latest."""
    return annotation.trusted, annotation.said_at


class EffectiveVotes:
    def __init__(self, annotations: Iterable[Annotation]) -> None:
        votes: dict[str, dict[str, Annotation]] = defaultdict(dict)
        claims: dict[tuple[str, str], dict[str, Annotation]] = defaultdict(dict)
        for annotation in sorted(annotations, key=get_precedence):
            if annotation.verdict in VERDICTS:
                votes[annotation.content_key][annotation.annotator] = annotation
            elif annotation.verdict == SPOOF_IN_PART:
                claims[annotation.bag, annotation.annotator][annotation.content_key] = annotation
        self.claims = {key: claim for key, claim in claims.items() if _resolve_claim(list(claim.values()), votes)}
        """`spoof-in-part` annotations, by (bag, annotator) and then by content key."""
        self.votes = {content_key: by_annotator for content_key, by_annotator in votes.items() if by_annotator}
        """By content key and then by annotator."""

    def get_effective(self, annotation: Annotation) -> Annotation | None:
        """Return the effective annotation with the same annotator, content key and bag as `annotation`."""
        if annotation.bag:
            return self.claims.get((annotation.bag, annotation.annotator), {}).get(annotation.content_key)
        return self.votes.get(annotation.content_key, {}).get(annotation.annotator)


def _resolve_claim(claim: list[Annotation], votes: dict[str, dict[str, Annotation]]) -> bool:
    """Return whether `claim` is effective, and delete the votes that it supersedes from `votes`.

    A claim conflicts with its annotator's votes only if every segment has a vote other than `spoof`.
    """
    annotator = claim[0].annotator
    own_votes = [votes[segment.content_key].get(annotator) for segment in claim]
    conflicting = [vote for vote in own_votes if vote is not None and vote.verdict != "spoof"]
    if len(conflicting) < len(claim):
        return True
    superseded = [vote for vote in conflicting if get_precedence(vote) < get_precedence(claim[0])]
    for vote in superseded:
        del votes[vote.content_key][annotator]
    return bool(superseded)
