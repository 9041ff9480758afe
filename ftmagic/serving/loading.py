"""A saved classifier of any kind. Only an encoder's imports torch."""

from pathlib import Path

from ftmagic.serving.classifier import Classifier, Settings
from ftmagic.serving.features import Similarity, Tfidf


def load_classifier(
    folder: Path, *, is_trusted: bool = False, is_exact: bool = False
) -> Classifier:
    """With `is_exact`, an encoder stays in fp32 on the CPU."""
    settings, head = Settings.of(folder), Classifier.load_head(folder)
    task = settings.task
    if simple := {each.kind: each for each in (Tfidf, Similarity)}.get(settings.features):
        return Classifier(task, simple.load(folder, task.joined_columns), head)
    from ftmagic.serving.encoder import Encoder
    from ftmagic.serving.extractor import Extractor

    encoder = Encoder.load(folder, is_trusted=is_trusted, is_exact=is_exact)
    return (Extractor if task.fields else Classifier)(task, encoder, head)
