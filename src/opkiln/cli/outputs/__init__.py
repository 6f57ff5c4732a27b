"""Shows and saves the outputs of a run."""

from opkiln.cli.outputs.labels import print_top_classes, read_labels
from opkiln.cli.outputs.npz_file import check_destination, save
from opkiln.cli.outputs.summary import print_summary
from opkiln.cli.outputs.tensors import flatten

__all__ = ["check_destination", "flatten", "print_summary", "print_top_classes", "read_labels", "save"]
