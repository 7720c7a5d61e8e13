"""Each loader, on Resemblyzer's real weights or on a small model that is built here."""

import importlib.util
import subprocess
import sys
import types

import numpy as np
import pytest

from dejavox import DejavoxError
from dejavox.oneshot.models import Differentiable, load_model
from tests.support import need
from tests.support.speech import real, voice

CLIPS = [voice(1, 1.0), voice(2, 2.0), voice(3, 1.0)]


def extra(name):
    need(importlib.util.find_spec(name), f"the lab extra, for {name}")
    return importlib.import_module(name)


def unit(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def test_checking_imports_no_model_library_and_not_the_lab():
    code = "import sys, dejavox.oneshot.checker; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert "dejavox.oneshot.models" in loaded.split()
    assert not {"torch", "onnxruntime", "sklearn", "librosa", "dejavox.lab"} & set(loaded.split())


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("resemblizer", "is not a model"),
        ("", "is not a model"),
        ("http://127.0.0.1:1/score", "not a service"),
        ("no_such_module:make", "Cannot import"),
        ("json:no_such_function", "Cannot import"),
        ("builtins:dict", "must return an object with"),
        (f"{__name__}:Unnormalised", "a row of length one"),
    ],
)
def test_a_wrong_model_is_explained(spec, message):
    with pytest.raises(DejavoxError, match=message):
        load_model(spec)


class Unnormalised:
    identity = "unnormalised"

    def embed(self, clips):
        return np.ones((len(clips), 4), np.float32)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.delitem(sys.modules, "dejavox.oneshot.models.resemblyzer", raising=False)
    with monkeypatch.context() as patch, pytest.raises(DejavoxError, match=r"\.\[lab\]"):
        patch.setitem(sys.modules, "torch", None)
        load_model("resemblyzer")


class TestResemblyzer:
    @pytest.fixture(scope="class")
    @staticmethod
    def model():
        need(importlib.util.find_spec("resemblyzer"), "the lab extra")
        return load_model("resemblyzer")

    @pytest.mark.filterwarnings("ignore::DeprecationWarning")
    def test_it_agrees_with_the_makers_code(self, model, monkeypatch):
        torch = extra("torch")
        load = torch.load
        monkeypatch.setattr(torch, "load", lambda *a, **k: load(*a, **k, weights_only=False))
        monkeypatch.setitem(sys.modules, "webrtcvad", types.ModuleType("webrtcvad"))
        makers = extra("resemblyzer")
        encoder, speech = makers.VoiceEncoder("cpu", verbose=False), real("sentences", 1)[0]
        # 31,520 samples are the fewest that make a second partial.
        clips = [speech[:length] for length in (4_000, 31_519, 31_520, 48_000)] + [speech / 50]
        louder = [makers.audio.normalize_volume(x, -30, increase_only=True) for x in clips]
        expected = [encoder.embed_utterance(x) for x in louder]
        np.testing.assert_allclose(model.embed(clips), expected, atol=2e-4)

    def test_forward_is_embed_with_gradients(self, model):
        assert isinstance(model, Differentiable)
        batch = extra("torch").tensor(CLIPS[1][None], device=model.device, requires_grad=True)
        embeddings = model.forward(batch)
        embeddings.sum().backward()
        np.testing.assert_allclose(embeddings.detach().cpu(), model.embed(CLIPS[1:2]), atol=2e-4)
        assert batch.grad.abs().max() > 0

    def test_silence_and_nothing_are_embedded(self, model):
        rows = model.embed([np.zeros(length, np.float32) for length in (0, 1, 16_000)])
        np.testing.assert_allclose(np.linalg.norm(rows, axis=1), 1, atol=1e-5)
        assert len(model.embed([])) == 0

    def test_another_checkpoint_is_not_unpickled(self, model, tmp_path, monkeypatch):
        (tmp_path / "resemblyzer").mkdir()
        (tmp_path / "resemblyzer" / "__init__.py").touch()
        (tmp_path / "resemblyzer" / "pretrained.pt").write_bytes(b"something else")
        monkeypatch.delitem(sys.modules, "resemblyzer", raising=False)
        monkeypatch.syspath_prepend(tmp_path)
        with pytest.raises(DejavoxError, match="is not the checkpoint"):
            load_model("resemblyzer")


class TestEcapa:
    def save(self, folder, seed):
        extra("torch").manual_seed(seed)
        extra("speechbrain")
        from speechbrain.lobes.models.ECAPA_TDNN import ECAPA_TDNN

        network = ECAPA_TDNN(80, channels=[32] * 4 + [96], attention_channels=8, lin_neurons=12)
        extra("torch").save(network.state_dict(), folder / "embedding_model.ckpt")
        return network

    def test_it_agrees_with_speechbrains_classifier(self, tmp_path):
        network, torch = self.save(tmp_path, 0), extra("torch")
        from speechbrain.inference.classifiers import EncoderClassifier
        from speechbrain.lobes.features import Fbank
        from speechbrain.processing.features import InputNormalization

        reference = EncoderClassifier(
            {
                "compute_features": Fbank(n_mels=80),
                "mean_var_norm": InputNormalization(norm_type="sentence", std_norm=False),
                "embedding_model": network,
                "classifier": torch.nn.Identity(),
            },
            {},
            run_opts={"device": "cpu"},
        )
        expected = [reference.encode_batch(torch.tensor(x))[0, 0].numpy() for x in CLIPS]
        model = load_model(f"ecapa:{tmp_path}")
        np.testing.assert_allclose(model.embed(CLIPS), unit(np.array(expected)), atol=1e-4)
        assert isinstance(model, Differentiable)
        self.save(tmp_path, 1)
        assert load_model(f"ecapa:{tmp_path}").identity != model.identity

    def test_a_checkpoint_with_more_than_tensors_is_refused(self, tmp_path):
        extra("speechbrain")
        extra("torch").save({"model": Unnormalised()}, tmp_path / "embedding_model.ckpt")
        with pytest.raises(DejavoxError, match="is not the weights"):
            load_model(f"ecapa:{tmp_path}")


class TestOnnx:
    def save(self, file, graph):
        extra("onnxruntime")
        extra("kaldi_native_fbank")
        onnx = extra("onnx")
        onnx.save(
            onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 13]> g {graph}'), file
        )
        return str(file)

    def waveform(self, file, batch="N", end=8000):
        """Its embedding is a stretch of the waveform itself."""
        return self.save(
            file,
            f"""(float[{batch}, T] audio) => (float[{batch}, D] out)
            <int64[1] start = {{7000}}, int64[1] end = {{{end}}}, int64[1] axis = {{1}}>
            {{ out = Slice(audio, start, end, axis) }}""",
        )

    @pytest.mark.parametrize("batch", ["N", 1])
    def test_a_waveform_model_keeps_the_order_of_clips(self, tmp_path, batch):
        clips = [x + np.float32(0.01) for x in CLIPS]
        model = load_model(self.waveform(tmp_path / "m.onnx", batch))
        expected = unit(np.array([x[7000:8000] for x in clips]))
        np.testing.assert_allclose(model.embed(clips), expected, atol=1e-6)
        assert not isinstance(model, Differentiable)
        assert load_model(f"onnx:{tmp_path}").identity == model.identity
        assert (
            load_model(self.waveform(tmp_path / "m.onnx", batch, 7999)).identity != model.identity
        )

    def test_it_keeps_to_the_thread_limit(self, tmp_path, monkeypatch):
        monkeypatch.setenv("OMP_NUM_THREADS", "3")
        model = load_model(self.waveform(tmp_path / "m.onnx"))
        assert model._session.get_session_options().intra_op_num_threads == 3

    def test_wespeaker_gets_kaldis_features(self, tmp_path):
        graph = """(float[N, T, 80] feats) => (float[N, 80] embs)
            { embs = ReduceMax<axes = [1], keepdims = 0>(feats) }"""
        model = load_model(self.save(tmp_path / "m.onnx", graph))
        kaldi, x = extra("torchaudio").compliance.kaldi, real("sentences", 1)[0]
        pcm = extra("torch").tensor(x)[None] * 32768
        frames = kaldi.fbank(pcm, num_mel_bins=80, window_type="hamming").numpy()
        assert model.identity.startswith("wespeaker:")
        expected = unit((frames - frames.mean(axis=0)).max(axis=0))
        np.testing.assert_allclose(model.embed([x])[0], expected, atol=1e-4)

    def test_titanet_gets_standardised_bands_and_their_length(self, tmp_path):
        graph = """(float[N, 64, T] audio_signal, int64[N] length)
            => (float[N, 65] embs, float[N] logits)
            <int64[1] axis = {1}>
            {
                energy = ReduceSumSquare<axes = [2], keepdims = 0>(audio_signal)
                logits = Cast<to = 1>(length)
                frames = Unsqueeze(logits, axis)
                embs = Concat<axis = 1>(energy, frames)
            }"""
        model = load_model(self.save(tmp_path / "m.onnx", graph))
        (row,) = model.embed([real("sentences", 1)[0][:16_000]])
        assert model.identity.startswith("titanet:")
        # A second is 101 frames, and the squares of 101 standardised values add up to 100.
        np.testing.assert_allclose(row[:64] / row[64], 100 / 101, atol=1e-3)

    def test_what_is_no_embedding_model_is_refused(self, tmp_path):
        frames = "(float[N, T] audio) => (float[N, T] out) { out = Identity(audio) }"
        unclear = "(float[N, A, B] audio) => (float[N, A, B] out) { out = Identity(audio) }"
        (tmp_path / "text.onnx").write_text("not a model")
        for spec, message in [
            (self.save(tmp_path / "frames.onnx", frames), "grows with the clip"),
            (self.save(tmp_path / "unclear.onnx", unclear), "wespeaker: or titanet:"),
            (str(tmp_path / "text.onnx"), "does not run"),
            (str(tmp_path / "absent.onnx"), "does not exist"),
            (f"onnx:{tmp_path}", "holds 3 files"),
        ]:
            with pytest.raises(DejavoxError, match=message):
                load_model(spec)

    def test_the_hub_is_asked_only_for_what_is_no_local_path(self, tmp_path, monkeypatch):
        hub, asked = extra("huggingface_hub"), []
        self.waveform(tmp_path / "m.onnx")

        def download(repo, allow_patterns):
            asked.append((repo, allow_patterns))
            if repo != "owner/repo":
                raise hub.errors.LocalEntryNotFoundError("refused")
            return str(tmp_path)

        monkeypatch.setattr(hub, "snapshot_download", download)
        monkeypatch.chdir(tmp_path)
        (tmp_path / "models").mkdir()
        assert load_model("owner/repo/m.onnx").identity == load_model("onnx:owner/repo").identity
        with pytest.raises(DejavoxError, match="does not exist"):
            load_model("onnx:models/mistyped")
        with pytest.raises(DejavoxError, match="name its folder instead"):
            load_model("onnx:owner/private")
        assert asked == [
            ("owner/repo", ["m.onnx"]),
            ("owner/repo", ["*.onnx"]),
            ("owner/private", ["*.onnx"]),
        ]
