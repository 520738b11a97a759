"""OnnxEmbedder beside sentence-transformers and fastembed, on a tiny BERT."""

import json
import pickle
import shutil

import numpy as np
import onnx
import pytest
import torch
import transformers
from fastembed import TextEmbedding
from fastembed.common.model_description import ModelSource, PoolingType
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import evaluation, losses, modules
from tokenizers import Tokenizer, models, pre_tokenizers

from onnxcustom import LoRA, OnnxEmbedder
from onnxcustom import training as t
from onnxcustom.bundle.bundle import Bundle
from onnxcustom.exceptions import UnsupportedModelError

from support import deployed

RNG = np.random.default_rng(0)
WORDS = [f"w{i}" for i in range(1, deployed.WORDS)]
# Each column has texts of other lengths, and the last batch is short.
ROWS = [
    tuple(" ".join(RNG.choice(WORDS, RNG.integers(2, longest))) for longest in (5, 12, 8, 6))
    for _ in range(14)
]
TEXTS, PAIRS, TRIPLETS = [row[1] for row in ROWS], [r[:2] for r in ROWS], [r[:3] for r in ROWS]
SIMILARITIES, LABELS = RNG.integers(5, size=14) / 4, np.arange(14) % 3
ONCE = {"max_iter": 1, "tol": None, "shuffle": False, "random_state": 0}


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    """A folder of transformers', with the model in ONNX too."""
    folder = tmp_path_factory.mktemp("encoder")
    deployed.bert().save_pretrained(folder)
    tokenizer = Tokenizer(models.WordLevel({w: i for i, w in enumerate(["_", *WORDS])}, "_"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    settings = {"tokenizer_object": tokenizer, "pad_token": "_", "model_max_length": 16}
    transformers.PreTrainedTokenizerFast(**settings).save_pretrained(folder)
    (folder / "onnx").mkdir()
    onnx.save(deployed.exported_bert(), folder / "onnx/model.onnx")
    return folder


def peer_of(encoder, *following):
    following = following or (modules.Pooling(32), modules.Normalize())
    return SentenceTransformer(modules=[modules.Transformer(str(encoder)), *following]).eval()


def saved(peer, encoder, folder):
    peer.save(str(folder), create_model_card=False)
    shutil.copytree(encoder / "onnx", folder / "onnx")
    return folder


def untrained(model, **params):
    return OnnxEmbedder(model, max_iter=0, **params).fit(TEXTS)


def same_weights(module):
    """Each parameter by the name of the tensor that the export has for it, and in that layout."""
    stored = deployed.exported_bert().graph.initializer
    arrays = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in stored}
    views = [v for p in module.parameters() for v in (p.data, p.data.t())]
    return {k: v for k, array in arrays.items() for v in views if np.array_equal(array, v)}


def supervised_contrastive(model):
    """sentence-transformers has no such loss, so its model is trained on the paper's formula."""

    def loss(columns, labels):
        vectors = model(columns[0])["sentence_embedding"]
        is_itself = torch.eye(len(labels), dtype=bool)
        chances = (vectors @ vectors.T / 0.1).masked_fill(is_itself, -torch.inf).log_softmax(1)
        positives = (labels[:, None] == labels) & ~is_itself
        return -sum(c[p].sum() / max(p.sum(), 1) for c, p in zip(chances, positives)) / len(labels)

    return loss


@pytest.mark.parametrize(
    ("loss", "theirs", "X", "y", "sizes"),
    [
        ("auto", losses.MultipleNegativesRankingLoss, PAIRS, None, (6, 1)),
        ("auto", losses.MultipleNegativesRankingLoss, TRIPLETS, None, (3, 2)),
        ("auto", losses.CoSENTLoss, PAIRS, SIMILARITIES, (6, 1)),
        (
            t.Triplet(0.1),
            lambda m: losses.TripletLoss(m, triplet_margin=0.1),
            TRIPLETS,
            None,
            (6, 1),
        ),
        ("auto", supervised_contrastive, TEXTS, LABELS, (6, 1)),
    ],
    ids=["InfoNCE", "hard negatives, accumulated", "CoSENT", "Triplet", "SupervisedContrastive"],
)
def test_each_step_gives_the_weights_of_sentence_transformers(encoder, loss, theirs, X, y, sizes):
    peer = peer_of(encoder)
    peer_loss, weights = theirs(peer), same_weights(peer)
    optimizer = torch.optim.SGD(peer.parameters(), 0.01, momentum=0.9)
    ours = OnnxEmbedder(encoder, loss=loss, optimizer=t.SGD(0.9), learning_rate=0.01, **ONCE)
    ours.set_params(batch_size=sizes[0], accumulate=sizes[1])
    first = {name: weight.clone() for name, weight in weights.items()}
    for part in (slice(6), slice(6, 12), slice(9, 14)):
        columns = [X[part]] if X is TEXTS else zip(*X[part])
        labels = None if y is None else torch.tensor(y[part])
        optimizer.zero_grad()
        expected = peer_loss([peer.preprocess(list(texts)) for texts in columns], labels)
        expected.backward()
        optimizer.step()
        ours.partial_fit(X[part], None if y is None else y[part])
        assert ours.loss_curve_[-1] == pytest.approx(expected.item(), rel=1e-4)
        for name, weight in ours.weights_.items():
            np.testing.assert_allclose(weight, weights[name], atol=2e-6, err_msg=name)
    assert len(ours.weights_) == len(weights) == 37
    assert max((weights[name] - first[name]).abs().max() for name in weights) > 1e-3
    np.testing.assert_allclose(ours.transform(TEXTS), peer.encode(TEXTS), atol=1e-5)


@pytest.mark.parametrize(
    "following",
    [
        lambda: [modules.Pooling(32, "cls")],
        lambda: [modules.Pooling(32, ("lasttoken", "max", "weightedmean", "mean_sqrt_len_tokens"))],
        lambda: [modules.Pooling(32), modules.Dense(32, 5), modules.Normalize()],
        lambda: [
            modules.Pooling(32),
            modules.Dense(32, 32, activation_function=torch.nn.GELU(), use_residual=True),
            modules.Dense(32, 5, False, torch.nn.SiLU(), use_residual=True),
        ],
    ],
    ids=["cls", "four modes", "dense", "residual"],
)
def test_the_models_own_modules_are_followed(encoder, following, tmp_path):
    peer = peer_of(encoder, *following())
    peer.max_seq_length = 7
    ours = untrained(saved(peer, encoder, tmp_path))
    np.testing.assert_allclose(ours.transform(TEXTS), peer.encode(TEXTS), atol=1e-5)
    assert len(ours.get_feature_names_out()) == peer.encode(TEXTS).shape[1]


def with_settings(folder, file, **settings):
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | settings))
    return folder


def test_a_dense_layer_may_be_stored_in_bfloat16(encoder, tmp_path):
    peer = peer_of(encoder, modules.Pooling(32), dense := modules.Dense(32, 5))
    dense.bfloat16()
    ours = untrained(saved(peer, encoder, tmp_path))
    assert b"BF16" in (tmp_path / "2_Dense/model.safetensors").read_bytes()
    np.testing.assert_allclose(ours.transform(TEXTS), peer.float().encode(TEXTS), atol=1e-5)


@pytest.mark.parametrize("include_prompt", [True, False])
def test_prompts_lower_case_and_truncation_are_followed(encoder, include_prompt, tmp_path):
    modes = ("cls", "mean", "max", "weightedmean", "lasttoken", "mean_sqrt_len_tokens")
    peer = peer_of(encoder, modules.Pooling(32, modes, include_prompt), modules.Normalize())
    folder = saved(peer, encoder, tmp_path / "base")
    prompts = {"query": "w1 _ w2 ", "document": "w3 "}
    settings = {"prompts": prompts, "default_prompt_name": "query", "truncate_dim": 180}
    with_settings(folder, "config_sentence_transformers.json", **settings)
    with_settings(folder, "sentence_bert_config.json", do_lower_case=True, max_seq_length=9)
    peer, ours = SentenceTransformer(str(folder)), untrained(folder)
    texts = [text.upper() for text in TEXTS]
    for name, theirs in [("document", {"prompt_name": "document"}), (None, {"prompt": ""})]:
        found = ours.transform(texts, prompt=name)
        np.testing.assert_allclose(found, peer.encode(texts, **theirs), atol=1e-5)
    np.testing.assert_allclose(ours.transform(texts), peer.encode(texts), atol=1e-5)
    assert len(ours.get_feature_names_out()) == 180
    (chosen := untrained(folder, prompt="document")).export(tmp_path / "tuned")
    found = untrained(tmp_path / "tuned").transform(texts)
    np.testing.assert_array_equal(found, chosen.transform(texts))
    both = OnnxEmbedder(folder, prompt=("query", "document"), max_iter=0)
    if not include_prompt:
        with pytest.raises(UnsupportedModelError, match="include_prompt=False"):
            both.fit(PAIRS)
        with pytest.warns(UserWarning, match="include_prompt=False"):
            untrained(folder, prompt=None)
        return
    both = pickle.loads(pickle.dumps(both.fit(PAIRS)))
    queries, documents = map(list, zip(*PAIRS))
    expected = np.stack([peer.encode_query(queries), peer.encode_document(documents)], axis=1)
    np.testing.assert_allclose(both.transform(PAIRS), expected, atol=1e-5)
    with pytest.raises(ValueError, match=r"transform\(X, prompt='query'\)"):
        both.transform(TEXTS)
    with pytest.raises(ValueError, match="no prompt 'qeury'"):
        both.transform(TEXTS, prompt="qeury")


def test_a_decoder_without_modules_is_pooled_at_its_last_token(encoder, tmp_path):
    folder = shutil.copytree(encoder, tmp_path / "model")
    with_settings(folder, "config.json", architectures=["BertForCausalLM"])
    expected = SentenceTransformer(str(folder)).encode(TEXTS, normalize_embeddings=True)
    np.testing.assert_allclose(untrained(folder).transform(TEXTS), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        ("sentence_bert_config.json", "processing_kwargs", {"text": {"max_length": 3}}),
        ("sentence_bert_config.json", "modality_config", {"message": {}}),
        ("2_Dense/config.json", "module_input_name", "token_embeddings"),
    ],
)
def test_a_setting_that_is_not_followed_is_refused_by_name(encoder, file, key, value, tmp_path):
    folder = saved(peer_of(encoder, modules.Pooling(32), modules.Dense(32, 5)), encoder, tmp_path)
    with pytest.raises(UnsupportedModelError, match=key):
        untrained(with_settings(folder, file, **{key: value}))


def test_a_run_of_the_last_release_reads_text_as_it_did(encoder, tmp_path):
    folder = saved(peer_of(encoder), encoder, tmp_path)
    texts = ["W1 w2 w3", *TEXTS]
    ours = untrained(folder, max_length=5)
    with_settings(folder, "sentence_bert_config.json", do_lower_case=True)
    with_settings(folder, "tokenizer_config.json", truncation_side="left")
    settings = {"prompts": {"query": "w1 "}, "default_prompt_name": "query", "truncate_dim": 4}
    with_settings(folder, "config_sentence_transformers.json", **settings)
    state = ours.__getstate__() | {"format": 2}
    state["run"]["source"]["companions"] = Bundle.load(folder).companions
    (opened := OnnxEmbedder()).__setstate__(state)
    np.testing.assert_array_equal(opened.transform(texts), ours.transform(texts))


def test_a_module_that_is_not_known_is_refused_unless_pooling_is_given(encoder, tmp_path):
    folder = saved(peer_of(encoder, modules.Pooling(32), modules.LayerNorm(32)), encoder, tmp_path)
    with pytest.raises(UnsupportedModelError, match=r"LayerNorm.*Pass pooling="):
        untrained(folder)
    found = untrained(folder, pooling="mean", normalize=True).transform(TEXTS)
    np.testing.assert_allclose(found, peer_of(encoder).encode(TEXTS), atol=1e-5)


def test_an_exported_folder_tells_its_pooling(encoder, tmp_path):
    ours = untrained(encoder, pooling="first", normalize=False)
    ours.export(tmp_path)
    np.testing.assert_array_equal(untrained(tmp_path).transform(TEXTS), ours.transform(TEXTS))
    shutil.copy(encoder / "model.safetensors", tmp_path)
    found = SentenceTransformer(str(tmp_path)).encode(TEXTS)
    np.testing.assert_allclose(found, ours.transform(TEXTS), atol=1e-5)


def test_the_scores_are_those_of_the_evaluators(encoder):
    ours, peer = untrained(encoder), peer_of(encoder)
    rows = [*TRIPLETS, (ROWS[0][0], ROWS[1][1], ROWS[0][3])]  # one query has two answers
    queries = {query: query for query, *_ in rows}
    corpus = {text: text for _, *texts in rows for text in texts}
    relevant = {query: {row[1] for row in rows if row[0] == query} for query in queries}
    retrieval = evaluation.InformationRetrievalEvaluator(queries, corpus, relevant)
    assert ours.score(rows) == pytest.approx(retrieval(peer)["cosine_ndcg@10"])
    similarity = evaluation.EmbeddingSimilarityEvaluator(*zip(*PAIRS), SIMILARITIES)
    assert ours.score(PAIRS, SIMILARITIES) == pytest.approx(similarity(peer)["spearman_cosine"])


def test_fastembed_serves_the_export(encoder, tmp_path):
    ours = OnnxEmbedder(LoRA(encoder, rank=2), learning_rate=0.05, **ONCE).fit(PAIRS)
    ours.export(tmp_path)
    before, after = (onnx.load(folder / "onnx/model.onnx").graph for folder in (encoder, tmp_path))
    assert (after.input, after.output) == (before.input, before.output)
    TextEmbedding.add_custom_model("tuned", PoolingType.MEAN, True, ModelSource(hf="tuned"), 32)
    served = TextEmbedding("tuned", tmp_path / "cache", specific_model_path=str(tmp_path))
    found = np.array(list(served.embed(TEXTS)))
    np.testing.assert_allclose(found, ours.transform(TEXTS), atol=1e-5)
    assert abs(found - peer_of(encoder).encode(TEXTS)).max() > 0.01
