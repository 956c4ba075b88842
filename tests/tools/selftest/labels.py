from functools import partial

from zipssl.data.corpus import Corpus
from zipssl.data.labels.store import write_labels


def label(manifests, labels_of, num_classes, rate_hz=50, name="labels"):
    """Write `labels_of(corpus, row)` for both splits. `name` is the folder's, and the codebook's hash."""
    for split in ("train", "dev"):
        corpus, header = Corpus.of_split(manifests, split), {"rate_hz": rate_hz, "num_classes": num_classes}
        write_labels(manifests / name, split, corpus, partial(labels_of, corpus), **header, codebook_hash=name)
