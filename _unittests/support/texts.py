"""A tiny encoder with a tokenizer that splits words, and texts for it. It needs no PyTorch."""

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from support import normal, parse

VOCABULARY = [
    "[PAD]",
    "[UNK]",
    "[CLS]",
    "[SEP]",
    "good",
    "bad",
    "film",
    "plot",
    "the",
    "is",
    "in",
    "paris",
    "rome",
    "ann",
    "##a",
    "##s",
]
POSITIONS = 12


def tokenizer():
    """Like published ones, it is saved with a padding and a truncation of its own."""
    pieces = Tokenizer(
        models.WordPiece({w: i for i, w in enumerate(VOCABULARY)}, unk_token="[UNK]")
    )
    pieces.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    pieces.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    pieces.enable_padding(length=8)
    pieces.enable_truncation(8)
    return pieces


def encoder(length="T", extra=""):
    """One layer of masked attention, on embeddings of words, positions and segments."""
    ids = f"int64[N,{length}]"
    return parse(
        f"""encoder ({ids} input_ids, {ids} attention_mask, {ids} token_type_ids)
            => (float[N,{length},8] hidden)
        <int64[1] zero = {{0}}, int64[1] one = {{1}}, float unit = {{1}}, float far = {{-1e9}}> {{
            length = Shape<start=1>(input_ids)
            place = Slice(positions, zero, length, zero)
            word = Gather(words, input_ids)
            segment = Gather(segments, token_type_ids)
            x = Sum(word, place, segment)
            {extra or "h = Identity(x)"}
            q = MatMul(h, query)
            k = Transpose<perm=[0,2,1]>(h)
            s = MatMul(q, k)
            m = Cast<to=1>(attention_mask)
            hidden_by = Sub(unit, m)
            low = Mul(hidden_by, far)
            bias = Unsqueeze(low, one)
            masked = Add(s, bias)
            p = Softmax(masked)
            mixed = MatMul(p, h)
            hidden = Add(h, mixed)
        }}""",
        words=normal(len(VOCABULARY), 8),
        positions=0.3 * normal(POSITIONS, 8),
        segments=normal(2, 8),
        query=0.1 * normal(8, 8),
    )


def reviews(count=24):
    """Texts of several lengths, each with one word that tells its label."""
    rng = np.random.default_rng(0)
    labels = np.array(["good", "bad"] * (count // 2))
    fillers = (rng.choice(["the", "film", "plots", "is"], rng.integers(4)) for _ in labels)
    return [" ".join([*words, label]) for words, label in zip(fillers, labels)], labels


def by_hand(texts, length=POSITIONS, **how):
    """The model's inputs, all padded to one length by the tokenizer itself."""
    pieces = tokenizer()
    pieces.enable_padding(length=length)
    pieces.enable_truncation(length)
    encodings = pieces.encode_batch(texts, **how)
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    return {k: np.array([getattr(e, field) for e in encodings]) for k, field in fields.items()}
