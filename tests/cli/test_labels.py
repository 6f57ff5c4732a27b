from pathlib import Path

import numpy as np
import pytest


@pytest.fixture
def classify(cli, write_model):
    """The arguments that rank the given scores by the given label file."""

    def arguments(scores, labels: str):
        np.save("scores.npy", np.array(scores, np.float32))
        Path("labels.txt").write_bytes(labels.encode())
        model = write_model("(float[n, 3] x) => (float[n, 3] y) { y = Identity (x) }")
        return "run", model, "scores.npy", "--labels", "labels.txt", "--top", 1

    return arguments


@pytest.mark.parametrize(
    "labels",
    [
        "ant\nbee\ncat",
        "background\nant\nbee\ncat\n",
        "\ufeffant\r\nbee\r\ncat\r\n\r\n\r\n",
        "bee\ncat\n",
        "ant\nbee\n\ncat",
        "ant\nbee\ncat\nTotal: 3",
        "# pets\nbackground\nant\nbee\n# mammals\ncat",
        "# \nbee\n#",
    ],
)
def test_ordinary_label_files_line_up(cli, classify, labels):
    assert cli.succeeds(*classify([[0.1, 0.7, 0.2]], labels)).row("bee") == ["bee", "1", "70.0%"]


def test_dropping_what_may_be_a_class_warns(cli, classify):
    with pytest.warns(UserWarning, match="'ant' is left out"):
        assert cli.succeeds(*classify([[1, 0, 0]], "ant\nbee\ncat\ndog")).row("bee")[1] == "0"


def test_logits_become_probabilities(cli, classify):
    result = cli.succeeds(*classify(np.log([[6, 3, 1]]), "\ufeffant\nbee\ncat"))
    assert result.row("ant") == ["ant", "0", "60.0%"]


def test_each_item_of_a_batch_is_ranked(cli, classify):
    result = cli.succeeds(*classify([[0, 0, 1], [1, 0, 0]], "ant\nbee\ncat"))
    assert [word for word in result.out.split() if word in ("ant", "bee", "cat")] == ["cat", "ant"]


def test_labels_are_not_markup(cli, classify):
    assert "[/b] :cat:" in cli.succeeds(*classify([[1, 0, 0]], "[/b] :cat:\nbee\ncat")).out


def test_a_wrong_number_of_labels_is_refused(cli, classify):
    message = cli.refuses(*classify([[1, 0, 0]], "a\nb\nc\nd\ne"))
    assert "5 labels" in message
    assert "[1, 3]" in message
