"""What a model's files say of it: one table of facts, and of the places that hold each."""

from __future__ import annotations

import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from onnxcustom.bundle import folders, image_processors, pictures
from onnxcustom.bundle.facts import Fact, Files
from onnxcustom.bundle.greedy import Greedy
from onnxcustom.messages import few

LABEL_COUNTS = ("num_classes", "num_labels", "_num_labels")
TIMM_LABELS = ("label_names", "label_descriptions")
POOLING_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
"""sentence-transformers' modes, in the order in which their vectors are joined."""
SENTENCE_FACTS = (
    "modules", "pooling", "pooling_width", "pools_prompt", "prompts", "default_prompt",
    "truncated_width", "lowers_case",
)  # fmt: skip
"""What a lone file keeps of sentence-transformers' files, in the order in which it is written."""
TOKENIZER_SETTINGS = (
    "add_prefix_space", "do_lower_case", "keep_accents", "legacy", "split_by_punct",
    "split_special_tokens", "src_lang", "strip_accents", "tokenize_chinese_chars",
)  # fmt: skip
_COUNTING_AFTER_PADDING = {
    "camembert": 1, "data2vec-text": 1, "esm": 1, "ibert": 1, "layoutlmv3": 1, "lilt": 0,
    "longformer": 1, "luke": 1, "markuplm": 0, "mpnet": 1, "roberta": 1,
    "roberta-prelayernorm": 1, "xlm-roberta": 1, "xlm-roberta-xl": 1, "xmod": 1,
}  # fmt: skip
"""The kinds of model whose positions start after their padding id, with the usual id."""
_UNLIMITED = 10**9
"""transformers writes 1e30 for a tokenizer that has no limit."""
_PICTURES = "take it away and pass size, mean and std to Images"


def _read_text(value: Any) -> str | None:
    return value if isinstance(value, str) else None


def _read_id(value: Any) -> int | None:
    return value if isinstance(value, int) and value >= 0 else None


def _read_ids(value: Any) -> list[int]:
    return [token for token in np.ravel(value).tolist() if isinstance(token, int)]


def _read_length(value: Any) -> int | None:
    return int(value) if isinstance(value, int | float) and 0 < value < _UNLIMITED else None


def _read_labels(table: Any) -> list[Any]:
    pairs = enumerate(table) if isinstance(table, list) else (table or {}).items()
    names = {int(key): name for key, name in pairs}
    if names.keys() != set(range(len(table or ()))):
        raise ValueError(f"its keys are {few(sorted(names))}, not the numbers from 0")
    if any(isinstance(name, list | dict) for name in names.values()):
        raise ValueError("a label is neither a string nor a number")
    return [name for _, name in sorted(names.items())]


def _write_labels(old: dict[str, Any] | None, labels: Sequence[Any]) -> Any:
    """Write them as Ultralytics does in the metadata, and as timm or transformers do in a file."""
    if old is None:
        return repr(dict(enumerate(labels)))
    counts = {key: len(labels) for key in LABEL_COUNTS if key in old}
    tables = {"id2label": dict(enumerate(labels)), "label2id": {x: i for i, x in enumerate(labels)}}
    if "pretrained_cfg" not in old:
        return old | tables | counts
    own = {key: value for key, value in old["pretrained_cfg"].items() if key not in TIMM_LABELS}
    kept = {key: value for key, value in old.items() if key not in TIMM_LABELS}
    count = {"num_classes": len(labels)}
    kept |= counts | count | {"label_names": list(labels), "pretrained_cfg": own | count}
    return kept | (tables if "id2label" in old else {})


def _write_data_files(old: dict[str, Any], counts: Mapping[str, int]) -> dict[str, Any]:
    own = old.get("transformers.js_config") or {}
    known = own.get("use_external_data_format")
    counts = {**known, **counts} if isinstance(known, dict) else counts
    return old | {"transformers.js_config": own | {"use_external_data_format": counts}}


def _read_special_tokens(file: Mapping[str, Any] | None) -> dict[str, str]:
    tokens = {role: x for role, x in (file or {}).items() if role.endswith("_token")}
    texts = {role: x.get("content") if isinstance(x, dict) else x for role, x in tokens.items()}
    return {role: text for role, text in texts.items() if isinstance(text, str)}


def _read_template(template: Any, name: str = "default") -> str | None:
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}.get(name)
    return _read_text(template)


def _read_settings(settings: Any) -> dict[str, Any] | None:
    return None if settings is None else {**settings}


def _is_for_sound(settings: Mapping[str, Any]) -> bool:
    """Tell sound's settings from pictures', whose classes were feature extractors too."""
    kind = str(settings.get("feature_extractor_type"))
    return "sampling_rate" in settings or kind.startswith(("AST", "Wav2Vec2", "Whisper"))


def _read_sound_settings(settings: Any) -> dict[str, Any] | None:
    return {**settings} if settings is not None and _is_for_sound(settings) else None


def _read_image_settings(settings: Any) -> dict[str, Any] | None:
    is_other = _read_sound_settings(settings) and "image_processor_type" not in settings
    return None if is_other else _read_settings(settings)


class Frames(NamedTuple):
    """The samples of a waveform that each frame is made of, and those from one to the next."""

    span: int
    hop: int


def _read_frames(file: Mapping[str, Any] | None) -> Frames | None:
    if not file or "conv_kernel" not in file:
        return None
    span = hop = 1
    for kernel, stride in zip(file["conv_kernel"], file["conv_stride"], strict=True):
        span, hop = span + (int(kernel) - 1) * hop, hop * int(stride)
    return None if file.get("add_adapter") else Frames(span, hop)


def _read_tokenizer_settings(file: Mapping[str, Any] | None) -> dict[str, Any]:
    return {key: x for key in TOKENIZER_SETTINGS if (x := (file or {}).get(key)) is not None}


def _read_side(side: Any) -> str | None:
    return None if side is None else {"left": "left", "right": "right"}[side.lower()]


def _read_declared_tokens(table: Any) -> list[dict[str, Any]]:
    fields = ("single_word", "lstrip", "rstrip", "normalized", "special")
    return [
        {
            "id": int(number),
            "content": token["content"],
            **{k: token[k] for k in fields if k in token},
        }
        for number, token in (table or {}).items()
    ]


def _read_unusual_encoding(file: Mapping[str, Any] | None) -> list[str]:
    file = file or {}
    unusual = {
        key: file.get(key) for key in ("processing_kwargs", "processor_kwargs", "tokenizer_args")
    }
    unusual["transformer_task"] = file.get("transformer_task") not in (None, "feature-extraction")
    unusual["modality_config"] = "message" in (file.get("modality_config") or ())
    unusual["query_expansion"] = file.get("query_expansion")
    return [key for key, value in unusual.items() if value]


def _read_modules(listed: Any) -> list[tuple[str, str]]:
    """Read each module's kind and folder. One from another package keeps its whole name."""
    return [
        (re.sub(r"^sentence_transformers\.(.*\.)?", "", module["type"]), module["path"])
        for module in listed or ()
    ]


def _write_modules(old: Any, modules: Sequence[tuple[str, str]]) -> list[dict[str, Any]]:
    own = "sentence_transformers.models."
    return [
        {"idx": i, "name": str(i), "path": folder, "type": kind if "." in kind else own + kind}
        for i, (kind, folder) in enumerate(modules)
    ]


def _read_pooling(file: Mapping[str, Any] | None) -> tuple[str, ...] | None:
    if file is None:
        return None
    named = file.get("pooling_mode") or [m for m, flag in POOLING_FLAGS.items() if file.get(flag)]
    return (named,) if isinstance(named, str) else tuple(named)


def _write_pooling(old: Any, modes: Sequence[str]) -> dict[str, Any]:
    if list(modes) != [mode for mode in POOLING_FLAGS if mode in modes]:  # flags have no order
        return {"pooling_mode": list(modes)}
    return {flag: mode in modes for mode, flag in POOLING_FLAGS.items()}


def _read_sentence_facts(entry: Mapping[str, Any] | None) -> dict[str, Any]:
    if entry is None:
        return {}
    modules = [(str(kind), str(folder)) for kind, folder in entry["modules"] or ()]
    if not all(folders.is_inside(folder) for _, folder in modules if folder):
        raise ValueError("a module lies outside the model's folder")
    facts = {name: entry[name] for name in SENTENCE_FACTS}
    return facts | {"modules": modules, "pooling": tuple(map(str, entry["pooling"] or ()))}


@dataclass(frozen=True)
class Config(Files):
    """A model's configuration, which ``Bundle.with_config`` writes. A new fact is one row.

    A fact that no file states is None, or empty. One in a damaged file raises a ``ValueError``.
    """

    module: str = ""
    """The folder of the sentence-transformers module that `of_module` has chosen."""

    model_type = Fact(_read_text, "config.json:model_type")
    genai_type = Fact(_read_text, "genai_config.json:model.type")
    architectures = Fact(lambda x: tuple(map(str, x or ())), "config.json:architectures")
    problem_type = Fact(_read_text, "config.json:problem_type")
    labels = Fact(
        _read_labels,
        "config.json:id2label",
        "config.json:label_names",
        "config.json:pretrained_cfg.label_names",
        "metadata:names",
        write=_write_labels,
        mend="give the class of each column with classes=",
    )
    names = Fact(_read_labels, "metadata:names", write=_write_labels)
    transformers_js = Fact(
        lambda file: (file or {}).get("transformers.js_config"),
        "config.json",
        write=_write_data_files,
    )

    # Limits on the number of tokens
    max_positions = Fact(
        _read_length, "config.json:max_position_embeddings", "config.json:n_positions"
    )
    context_length = Fact(_read_length, "genai_config.json:model.context_length")
    max_tokens = Fact(_read_length, "tokenizer_config.json:model_max_length")
    last_max_length = Fact(_read_length, "tokenizer_config.json:max_length")  # fastembed reads it
    max_sentence_tokens = Fact(_read_length, "sentence_bert_config.json:max_seq_length")
    truncation = Fact(_read_length, "tokenizer.json:truncation.max_length")

    # What transformers puts over tokenizer.json
    tokenizer_class = Fact(
        _read_text, "tokenizer_config.json:tokenizer_class", "config.json:tokenizer_class"
    )
    tokenizer_backend = Fact(_read_text, "tokenizer_config.json:backend")
    tokenizer_settings = Fact(
        _read_tokenizer_settings,
        "tokenizer_config.json",
        write=lambda old, x: {k: v for k, v in old.items() if k not in TOKENIZER_SETTINGS} | x,
    )
    tokenizer_inputs = Fact(
        lambda x: None if x is None else list(x), "tokenizer_config.json:model_input_names"
    )
    declared_tokens = Fact(_read_declared_tokens, "tokenizer_config.json:added_tokens_decoder")
    padding_side = Fact(_read_side, "tokenizer_config.json:padding_side")
    truncation_side = Fact(_read_side, "tokenizer_config.json:truncation_side")
    saved_padding_side = Fact(_read_side, "tokenizer.json:padding.direction")

    decoder_positions = Fact(
        _read_length,
        "config.json:max_target_positions",
        "config.json:decoder.max_position_embeddings",
        "config.json:max_position_embeddings",
        "genai_config.json:model.context_length",
    )

    # How an encoder-decoder writes. Old exports say it in config.json.
    greedy = Fact(
        Greedy.of,
        "generation_config.json",
        "genai_config.json:search",
        "config.json",
        mend="take that setting out",
    )
    generation = Fact(_read_settings, "generation_config.json")
    genai_search = Fact(_read_settings, "genai_config.json:search")
    decoder_start_id = Fact(
        _read_id, "config.json:decoder_start_token_id", "config.json:decoder.decoder_start_token_id"
    )
    decoder_end_ids = Fact(_read_ids, "config.json:decoder.eos_token_id")

    # Special tokens: their texts by role, such as "eos_token", and their ids
    special_tokens = Fact(
        _read_special_tokens, "special_tokens_map.json", "tokenizer_config.json", merge=operator.or_
    )
    added_tokens = Fact(
        lambda x: {token["content"]: int(token["id"]) for token in x or ()},
        "tokenizer.json:added_tokens",
    )
    end_ids = Fact(_read_ids, "config.json:eos_token_id")
    generation_end_ids = Fact(
        _read_ids,
        "generation_config.json:eos_token_id",
        "genai_config.json:model.eos_token_id",
        merge=operator.add,
    )
    padding_id = Fact(_read_id, "config.json:pad_token_id")
    genai_padding_id = Fact(_read_id, "genai_config.json:model.pad_token_id")
    tokenizer_padding_id = Fact(_read_id, "tokenizer.json:padding.pad_id")
    chat_template = Fact(
        _read_template,
        "chat_template.jinja",
        "chat_template.json:chat_template",
        "tokenizer_config.json:chat_template",
    )
    tool_template = Fact(
        lambda x: None if isinstance(x, str) else _read_template(x, "tool_use"),
        "tokenizer_config.json:chat_template",
    )
    tool_template_file = Fact(_read_text, "additional_chat_templates/tool_use.jinja")

    # sentence-transformers: the kind and the folder of each module, and their settings
    modules = Fact(_read_modules, "modules.json", write=_write_modules)
    pooling = Fact(_read_pooling, "{0.pooling_folder}/config.json", write=_write_pooling)
    pooling_width = Fact(
        _read_length,
        "{0.pooling_folder}/config.json:word_embedding_dimension",
        "{0.pooling_folder}/config.json:embedding_dimension",
    )
    activation = Fact(
        lambda x: str(x or "Tanh").rpartition(".")[2], "{0.module}/config.json:activation_function"
    )
    is_residual = Fact(bool, "{0.module}/config.json:use_residual")
    module_input = Fact(_read_text, "{0.module}/config.json:module_input_name")
    module_output = Fact(_read_text, "{0.module}/config.json:module_output_name")
    pools_prompt = Fact(lambda x: x is not False, "{0.pooling_folder}/config.json:include_prompt")
    is_causal = Fact(lambda x: x is not False, "config.json:is_causal")
    lowers_case = Fact(bool, "sentence_bert_config.json:do_lower_case")
    unusual_encoding = Fact(_read_unusual_encoding, "sentence_bert_config.json")
    prompts = Fact(
        lambda x: {name: str(text or "") for name, text in (x or {}).items()},
        "config_sentence_transformers.json:prompts",
    )
    default_prompt = Fact(_read_text, "config_sentence_transformers.json:default_prompt_name")
    truncated_width = Fact(_read_length, "config_sentence_transformers.json:truncate_dim")

    # What an export keeps in the model itself, where no file beside it does. It wins over those.
    max_length = Fact(_read_length, "metadata:onnxcustom.max_length")
    normalizes = Fact(lambda x: x is not False, "metadata:onnxcustom.normalize")
    sentence_facts = Fact(_read_sentence_facts, "metadata:onnxcustom.sentence_transformers")

    # Pictures: how they are prepared for the model, and how its own nodes resize them
    image_processor = Fact(
        _read_image_settings,
        "processor_config.json:image_processor",
        "preprocessor_config.json",
        write=image_processors.write_settings,
        mend=_PICTURES,
    )
    timm_transform = Fact(_read_settings, "config.json:pretrained_cfg", mend=_PICTURES)
    ultralytics_task = Fact(_read_text, "metadata:task")
    ultralytics_model = Fact(
        lambda x: str(x or ""), "metadata:head", "metadata:description", merge=operator.add
    )
    ultralytics_size = Fact(lambda x: x and pictures.read_pair(x), "metadata:imgsz", mend=_PICTURES)
    resizing = Fact(
        pictures.read_resizing, "metadata:onnxcustom.images", write=lambda old, x: x and asdict(x)
    )
    detector = Fact(_read_settings, "metadata:onnxcustom.detector")
    # The number that y's boxes or masks had for each class, unless those count up from the first
    class_numbers = Fact(lambda x: list(map(int, x or ())), "metadata:onnxcustom.class_numbers")

    # Sound: how it becomes features, and how the model's convolutions turn a waveform into frames
    feature_extractor = Fact(
        _read_sound_settings,
        "processor_config.json:feature_extractor",
        "processor_config.json:audio_processor",
        "preprocessor_config.json",
        mend="pass the features as an array",
    )
    frames = Fact(_read_frames, "config.json")

    # What the columns of a CTC model write
    vocabulary = Fact(lambda x: {**(x or {})}, "vocab.json", mend="pass alphabet=")
    added_vocabulary = Fact(lambda x: {**(x or {})}, "added_tokens.json")
    vocabulary_language = Fact(_read_text, "tokenizer_config.json:target_lang")
    vocabulary_size = Fact(_read_length, "config.json:vocab_size")
    characters = Fact(
        lambda x: x.splitlines() if x else None,
        "metadata:character",
        write=lambda old, x: "\n".join(x),
    )
    alphabet = Fact(lambda x: x and list(map(str, x)), "metadata:onnxcustom.alphabet")

    # Masks: the label that transformers ignores, and whether it drops 0 and moves the others down
    ignored_label = Fact(_read_id, "config.json:semantic_loss_ignore_index")
    reduces_labels = Fact(
        bool,
        "processor_config.json:image_processor.do_reduce_labels",
        "preprocessor_config.json:do_reduce_labels",
        "preprocessor_config.json:reduce_labels",
    )

    # A DataFrame's columns: those of the one input in order, or that of each input
    columns = Fact(lambda x: list(x or ()), "metadata:feature_names_in")
    input_columns = Fact(lambda x: None if x is None else dict(x), "metadata:input_columns")

    @property
    def pooling_folder(self) -> str:
        return str(dict(self.get("modules") or ()).get("Pooling", "1_Pooling"))

    @property
    def padding_position(self) -> int | None:
        """The position of the padding, if the model numbers its tokens after it as RoBERTa does."""
        usual = _COUNTING_AFTER_PADDING.get(kind := self.get("model_type"))
        stated = self.get("padding_id")
        return usual if usual is None or stated is None or kind == "mpnet" else int(stated)

    @property
    def stated_length(self) -> int | None:
        """The number of tokens at which texts are to be cut, by the first place that says so."""
        return self.max_length or self.max_sentence_tokens or self.max_tokens

    def of_module(self, folder: str) -> Config:
        """Choose the module whose `activation` and the like are read."""
        return replace(self, module=folder)

    def get(self, name: str) -> Any:
        """Read a fact that a job can do without: None if its file is damaged."""
        try:
            return getattr(self, name)
        except ValueError:
            return None

    def states(self, name: str) -> bool:
        """Tell whether a file has an entry for a fact, even one that makes no sense."""
        return any(getattr(Config, name).find_stated(self))

    def list_differences(self, other: Config) -> list[str]:
        """Name the facts that another configuration gives another value."""
        names = (name for name, fact in vars(Config).items() if isinstance(fact, Fact))
        return [name for name in names if repr(self.get(name)) != repr(other.get(name))]
