"""Each example, small enough to take a second or two."""

import random

import pytest
import torch

import amplifier
import common
import forecast
import language_model
import seq2seq
import streaming

SMALL_LANGUAGE_MODEL = "--hidden 16 --batch 4 --steps 10 --rate 0.03"


@pytest.fixture
def run(tmp_path):
    def main(example, flags, *paths):
        return example.main([*map(str, paths), *flags.split(), "--output", str(tmp_path / "plots")])

    return main


@pytest.fixture
def corpus(tmp_path):
    """Lines of 12 words, most of which follow from the word before."""
    choose = random.Random(0).choice
    for name, count in [("train", 400), ("valid", 40), ("test", 40)]:
        words = [choose(["red", "green", "blue", "black"]) for _ in range(count)]
        lines = [f"{word} a b c d e f g h i j {word}\n" for word in words]
        (tmp_path / f"{name}.txt").write_text("".join(lines))
    return tmp_path


@pytest.fixture(scope="module")
def dictionary():
    return seq2seq.read_dictionary()


def plots(tmp_path):
    return [p.name for p in (tmp_path / "plots").iterdir() if p.read_bytes().startswith(b"\x89PNG")]


def test_default_forecast_beats_both_naive_forecasts(run, kernels, tmp_path):
    result = run(forecast, "")
    assert result.losses["training"][result.best_epoch - 1] < result.losses["training"][0] / 4
    errors = result.errors
    assert errors["GRU"] < errors["same month last year"] < errors["last value"]
    assert kernels.passes["backward"] > 0
    assert plots(tmp_path) == ["forecast.png"]


def test_classic_forecast_learns(run, kernels):
    result = run(forecast, "--raw --no-reset-after --hidden 256 --look-back 1 --epochs 10")
    assert result.losses["training"][-1] < result.losses["training"][0] / 2
    assert kernels.passes["backward"] > 0


def test_forecast_stops_early_with_the_best_weights(run):
    stopped = run(forecast, "--layer torch --patience 3 --min-improvement 1")
    assert (stopped.best_epoch, len(stopped.losses["validation"])) == (1, 4)
    torch.testing.assert_close(stopped.forecast, run(forecast, "--epochs 1").forecast)


def test_forecast_learns_nothing_from_the_test_part(run, monkeypatch):
    before = run(forecast, "--epochs 3")
    series = forecast.load_airpassengers()
    series[forecast.TEST_START :] *= 3
    monkeypatch.setattr(forecast, "load_airpassengers", lambda: series)
    after = run(forecast, "--epochs 3")
    assert after.losses == before.losses
    assert after.errors != before.errors


def test_language_model_learns_with_each_layer(run, kernels, corpus, tmp_path):
    flags = f"{SMALL_LANGUAGE_MODEL} --epochs 3 --batches 20 --layer fused torch lstm"
    results = run(language_model, flags, corpus)
    for result in results.values():
        assert result.perplexities[-1] < result.perplexities[0]
        assert result.test_perplexity < 2
        assert result.reach[0] > result.reach[-1]
    assert results["fused"].perplexities == pytest.approx(results["torch"].perplexities, rel=1e-3)
    assert 4 * results["fused"].layer_parameters == 3 * results["lstm"].layer_parameters
    assert kernels.passes["backward"] == 3 * 20 + 1  # the updates, and the gradient's reach
    assert plots(tmp_path) == ["gradient_reach.png"]


def test_language_model_takes_the_variants(run, corpus):
    variants = "--no-reset-after --recurrent-dropout 0.1 --norm layer --coupled-gates --residual"
    flags = f"{SMALL_LANGUAGE_MODEL} --epochs 2 --batches 20 --depth 2 {variants}"
    result = run(language_model, flags, corpus)["fused"]
    assert result.perplexities[-1] < result.perplexities[0]
    assert result.layer_parameters == 2 * (2 * 16) * (16 + 16 + 3)  # two gates; two biases, a gain


def test_language_model_reads_unknown_words(corpus):
    (corpus / "test.txt").write_text("\ufeffa café\r\n\r\na thé\r\n", encoding="utf-8")
    (training, _, test), words = language_model.read_corpus(corpus, 1)
    a, unknown, end = training[1, 0], words - 1, training[12, 0]
    assert test[:, 0].tolist() == [a, unknown, end, a, unknown, end]


@pytest.mark.parametrize(
    ("folder", "flags", "message"),
    [
        ("absent", "", "train.txt is missing"),
        (".", "--batch 1000", "valid.txt has too few words"),
        (".", "--layer fused lstm --norm layer", "only --layer fused takes norm"),
    ],
)
def test_language_model_names_a_mistake(run, corpus, folder, flags, message):
    with pytest.raises(SystemExit, match=message):
        run(language_model, flags, corpus / folder)


@pytest.mark.parametrize("encoder", ["", "--transformer"])
def test_seq2seq_learns(run, kernels, dictionary, monkeypatch, tmp_path, encoder):
    monkeypatch.setattr(seq2seq, "read_dictionary", lambda: dictionary)
    result = run(
        seq2seq, f"--hidden 16 --words 1500 --held-out 64 --batch 32 --rate 0.02 {encoder}"
    )
    assert result.losses[-1] < 0.8 * result.losses[0]
    assert result.phoneme_error < 0.7
    assert kernels.passes["backward"] > 0
    assert plots(tmp_path) == ["attention.png"]


@pytest.mark.parametrize("transformer", [False, True])
def test_seq2seq_ignores_padding_with_either_layer(transformer):
    models = {layer: seq2seq.Pronouncer(layer, 8, transformer) for layer in common.CELLS}
    models["torch"].load_state_dict(models["fused"].state_dict())
    letters = seq2seq.spell([("cat", []), ("caterpillar", [])], "cpu")
    targets = torch.randint(3, 40, (2, 4))
    alone, _ = models["torch"](letters[:1, :3], targets[:1])
    for model in models.values():
        torch.testing.assert_close(model(letters, targets)[0][:1], alone)


@pytest.mark.parametrize(
    ("first", "second", "edits"), [(b"kitten", b"sitting", 3), (b"", b"ab", 2), (b"ab", b"b", 1)]
)
def test_edit_distance(first, second, edits):
    assert seq2seq.edit_distance(first, second) == edits


def test_streaming_learns_and_matches_the_whole_sequence(run, kernels):
    flags = "--hidden 32 --steps 16 --updates 40 --frames 100"
    fused, theirs = run(streaming, flags), run(streaming, f"{flags} --layer torch")
    assert fused.losses[-1] < fused.losses[0] / 2
    assert fused.losses == pytest.approx(theirs.losses, rel=1e-4)
    for result in (fused, theirs):
        assert result.stream_difference < 1e-5
        assert result.rollout_difference < 1e-5
    assert kernels.passes == {"forward": 40 + 2 * (100 + 1), "backward": 40}


def test_the_amplifier_learns_and_runs_from_c(run, kernels):
    result = run(amplifier, "--updates 100 --seconds 1")
    assert result.losses[-1] < result.losses[0] / 20 and kernels.passes["backward"] == 100
    assert result.difference < 1e-5
    assert result.report.startswith("750 buffers") and "worst" in result.report
