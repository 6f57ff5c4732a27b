import numpy as np
import onnx
import pytest
import safetensors.numpy

import opkiln
from harness import BACKENDS, onnx_model
from opkiln import losses, optim

LINEAR = """g (float[n, 2] x) => (float[n, 3] y)
    <float[2, 3] w = {1, -1, 0.5, 0, 2, -2}, float[3] b = {0, 0, 0}> {
    product = MatMul(x, w)
    y = Add(product, b) }"""
NETWORK = """g (float[n, 2] x) => (float[n, 2] y)
    <float[2, 2] first = {1, -1, 0.5, 2}, float[2, 2] head = {1, 0, -1, 1},
     float[2] gain = {1, 1}, float[2] shift = {0, 0},
     float[2] mean = {0, 0}, float[2] variance = {1, 1}, float ratio = {0.25}, float[2] mask = {0, -10000}> {
    hidden = MatMul(x, first)
    normal = BatchNormalization(hidden, gain, shift, mean, variance)
    kept = Dropout(normal, ratio)
    y = MatMul(kept, head)
    unused = Add(y, mask) }"""
RNG = np.random.default_rng(0)
X, LABELS, TARGETS = (
    RNG.standard_normal((8, 2), np.float32),
    RNG.integers(0, 2, 8),
    RNG.random((8, 3), np.float32),
)
W = np.array([[1, -1, 0.5], [0, 2, -2]])
LOGITS = X @ W
LOG_P = LOGITS - np.log(np.exp(LOGITS).sum(1, keepdims=True))
PICKED = -LOG_P[range(8), LABELS]


def trainer(text=LINEAR, **keywords):
    return opkiln.Trainer(onnx_model(text), **keywords)


@pytest.mark.parametrize(
    ("loss", "target", "expected"),
    [
        ("cross_entropy", LABELS, PICKED.mean()),
        ("cross_entropy", TARGETS, -(LOG_P * TARGETS).sum(1).mean()),
        (losses.CrossEntropy(reduction="none"), LABELS[:, None], PICKED),
        (losses.CrossEntropy(ignore_index=0, reduction="sum"), LABELS, PICKED[LABELS == 1].sum()),
        (losses.CrossEntropy(weights=[1, 3, 5]), LABELS, np.average(PICKED, weights=1 + 2 * LABELS)),
        ("nll", LABELS, -LOGITS[range(8), LABELS].mean()),
        ("mse", TARGETS, ((LOGITS - TARGETS) ** 2).mean()),
        ("bce", TARGETS, (np.logaddexp(0, LOGITS) - LOGITS * TARGETS).mean()),
    ],
)
def test_losses(loss, target, expected):
    np.testing.assert_allclose(
        trainer(loss=loss, backend="reference").step({"x": X}, target), expected, rtol=1e-5
    )


def test_a_final_softmax_is_not_applied_twice():
    text = LINEAR.replace("y = Add(product, b)", "z = Add(product, b)\n y = Softmax(z)")
    assert trainer(text, backend="reference").step({"x": X}, LABELS) == pytest.approx(PICKED.mean(), 1e-5)


def numpy_training(name, rate, clip=np.inf):
    w, mean, square = W.copy(), 0, 0
    for number in (1, 2, 3):
        grad = X.T @ (2 * (X @ w - TARGETS)) / TARGETS.size
        grad *= min(1, clip / np.linalg.norm(grad))
        grad += 0.1 * w if name in ("SGD", "Adam") else 0
        mean, square = 0.9 * mean + grad * (1 if name == "SGD" else 0.1), 0.999 * square + 0.001 * grad**2
        step = mean if name == "SGD" else mean / (1 - 0.9**number) / np.sqrt(square / (1 - 0.999**number))
        step = step + (0.1 * w if name in ("AdamW", "LAMB") else 0)
        w -= rate(number - 1) * step * (np.linalg.norm(w) / np.linalg.norm(step) if name == "LAMB" else 1)
    return w


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("name", "clip"), [("SGD", None), ("SGD", 0.3), ("Adam", None), ("AdamW", None), ("LAMB", None)]
)
def test_optimizers_with_accumulation_and_a_schedule(name, clip, backend):
    rate = optim.warmup(optim.cosine(0.1, 4), 2)
    optimizer = getattr(optim, name)(rate, weight_decay=0.1, **({"momentum": 0.9} if name == "SGD" else {}))
    tuning = trainer(
        loss="mse", optimizer=optimizer, trainable=["w"], accumulate=2, clip_norm=clip, backend=backend
    )
    for half in [slice(4), slice(4, 8)] * 3:
        tuning.step({"x": X[half]}, TARGETS[half])
    np.testing.assert_allclose(tuning.weights["w"], numpy_training(name, rate, clip or np.inf), atol=2e-5)


def test_only_weights_are_trained_and_statistics_follow_the_data():
    tuning = trainer(NETWORK, training_mode=True)
    assert tuning.trainable == ["first", "head", "gain", "shift"]
    tuning.step({"x": X}, LABELS)
    np.testing.assert_allclose(tuning.weights["mean"], 0.1 * (X @ [[1, -1], [0.5, 2]]).mean(0), atol=1e-6)


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_resuming_gives_the_same_numbers(precision, tmp_path):
    whole, resumed = (
        trainer(NETWORK, training_mode=True, accumulate=2, precision=precision) for _ in range(2)
    )
    history = [whole.step({"x": X}, LABELS) for _ in range(3)]
    assert history[0] != history[1]  # the same weights, but other units dropped
    whole.save(tmp_path / "checkpoint")
    resumed.load(tmp_path / "checkpoint")
    assert [resumed.step({"x": X}, LABELS) for _ in range(4)] == [
        whole.step({"x": X}, LABELS) for _ in range(4)
    ]


def test_a_checkpoint_of_format_1_opens(tmp_path):
    header = '{"format_version": 1, "seed": 0, "batches": 7, "steps": 7, "loss_scale": 1.0, "calm_steps": 0}'
    safetensors.numpy.save_file(
        {"weight/w": np.ones((2, 3), np.float32)}, tmp_path / "old", {"opkiln": header}
    )
    tuning = trainer(optimizer=optim.SGD(), trainable=["w"])
    tuning.load(tmp_path / "old")
    assert (tuning.progress.steps, tuning.weights["w"].sum()) == (7, 6)
    with pytest.raises(opkiln.InputError, match="lacks 'mean/b'"):
        trainer().load(tmp_path / "old")
    (tmp_path / "old").write_bytes(b"nonsense")
    with pytest.raises(opkiln.InputError, match="not an opkiln checkpoint"):
        tuning.load(tmp_path / "old")


def test_an_overflow_skips_the_step_and_lowers_the_scale():
    tuning = trainer(loss="mse", precision="float16")
    tuning.step({"x": X}, TARGETS + 1000)
    assert (tuning.progress.steps, tuning.progress.loss_scale) == (0, 2048)
    assert tuning.weights["w"].tolist() == W.tolist()


@pytest.mark.parametrize(
    ("x", "labels", "message"),
    [
        (X, LABELS + 3, "label [34] is out of range"),
        (X * np.nan, LABELS, r"the loss \(nan\) is not finite"),
        (X, LABELS[:5], r"the target is int64 \[5\]"),
    ],
)
def test_a_bad_batch_changes_nothing(x, labels, message):
    tuning = trainer()
    for _ in range(2):  # before there is a plan, and after
        before = tuning.weights["w"]
        with pytest.raises(opkiln.InputError, match=message):
            tuning.step({"x": x}, labels)
        assert (tuning.weights["w"] == before).all()
        tuning.step({"x": X}, LABELS)


def test_export_changes_only_the_trained_weights(tmp_path):
    original = onnx_model(NETWORK)
    onnx.save(original, tmp_path / "model.onnx")
    tuning = opkiln.Trainer(tmp_path / "model.onnx", trainable=["he*"])
    tuning.step({"x": X}, LABELS)
    tuning.export(tmp_path / "model.onnx")
    pairs = zip(original.graph.initializer, onnx.load(tmp_path / "model.onnx").graph.initializer, strict=True)
    assert [new.name for old, new in pairs if new != old] == ["head"]
    (served,) = opkiln.InferenceSession(tmp_path / "model.onnx").run(None, {"x": X})
    np.testing.assert_allclose(served, tuning.evaluate({"x": X})[1], atol=1e-6)


@pytest.mark.parametrize(
    ("text", "changes", "message"),
    [
        (LINEAR, {"optimizer": optim.Adam()}, "optimizer AdamW, not Adam"),
        (LINEAR, {"precision": "bfloat16"}, "precision float16, not bfloat16"),
        (LINEAR, {"accumulate": 3}, "accumulate 2, not 3"),
        (LINEAR, {"loss": "mse"}, "loss CrossEntropy, not MSE"),
        (LINEAR.replace("0.5", "0.25"), {}, "another model"),
    ],
)
def test_a_checkpoint_of_another_run_is_refused(text, changes, message, tmp_path):
    arguments = {"trainable": ["b"], "precision": "float16", "accumulate": 2}
    trainer(**arguments).save(tmp_path / "state")
    with pytest.raises(opkiln.InputError, match=message):
        trainer(text, **arguments | changes).load(tmp_path / "state")


@pytest.mark.filterwarnings("error")
def test_a_checkpoint_goes_on_with_new_settings(tmp_path):
    trainer(optimizer=optim.AdamW(0.1, weight_decay=0), clip_norm=1).save(tmp_path / "state")
    frozen = trainer(optimizer=optim.AdamW(0, [0.9, 0.999], weight_decay=0.0), clip_norm=1.0)
    frozen.load(tmp_path / "state")
    frozen.step({"x": X}, LABELS)
    assert frozen.weights["w"].tolist() == W.tolist()
    with pytest.warns(UserWarning, match="clip_norm 1.0; going on with None"):
        trainer(optimizer=optim.AdamW(weight_decay=0)).load(tmp_path / "state")
