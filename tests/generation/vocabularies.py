"""The keys of small tokenizers."""

import json

from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from tests.gguf_files.models import VOCABULARY

TEMPLATE = "{% for m in messages %}<user>{{ m.content }}{{ eos_token }}{% endfor %}{{ 'A:' if add_generation_prompt }}"
MERGES = ["t h", "th e", "\u0120 the", "1 2", "12 3", "123 4", "' s", "\u010a \u010a", "\u0120 \u0120", ": \u0120"]
WORDS = sorted(pre_tokenizers.ByteLevel.alphabet()) + [merge.replace(" ", "") for merge in MERGES]
TOKENS = [*WORDS, "<user>", "<end>", *(f"[PAD{index}]" for index in range(VOCABULARY - len(WORDS) - 2))]
USER, END = len(WORDS), len(WORDS) + 1

TEXTS = [
    "It's 2024, the THEN  caf\xe9's\n\n  theme: 12345 \N{SNOWMAN}! WE'LL \u017f'\u017f",
    "cafe\u0301 n\u0303o a\u0308\u0323 \u0301 .\u0301 \u0939\u093f\u0928\u094d\u0926\u0940",
    "\u0e20\u0e32\u0e29\u0e32\u0e44\u0e17\u0e22\u0e17\u0e35\u0e48",
    "\U0001f600\U0001f468\u200d\U0001f469\u200d\U0001f467 \u2764\ufe0f \U0001f1eb\U0001f1f7 1\ufe0f\u20e3",
    "\u4f60\u597d\uff0c\u4e16\u754c\u3002\u3053\u3093\u306b\u3061\u306f \ud55c\uad6d\uc5b4",
    "\uff11\uff12\uff13 \u0663\u0664 \xbd\xb2",
    "3.14159 1,000,000 x86_64 0xFF\r\n\tdef f():\r\n\t\treturn  \n \u3000\xa0end  ",
    " <user>, <end> and \ufdd0000041",
]


def tokenizer_keys(template=TEMPLATE, **changes):
    kinds = [1] * len(WORDS) + [4, 3] + [5] * (VOCABULARY - END - 1)
    keys = {"model": "gpt2", "pre": "qwen2", "tokens": TOKENS, "token_type": kinds, "merges": MERGES}
    keys |= {"eos_token_id": END, **changes}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | {"tokenizer.chat_template": template}


def merging_everything(pre):
    """Trained on TEXTS without cutting them into words, so a cut in the wrong place changes the ids."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    pieces = [text[start : start + 3] for text in TEXTS for start in range(len(text))]
    tokenizer.train_from_iterator(pieces, trainers.BpeTrainer(initial_alphabet=WORDS[:256], show_progress=False))
    trained = json.loads(tokenizer.to_str())["model"]
    tokens = [*sorted(trained["vocab"], key=trained["vocab"].get), "<user>", "<end>"]
    kinds, merges = [1] * (len(tokens) - 2) + [4, 3], list(map(" ".join, trained["merges"]))
    ends = dict.fromkeys(["bos_token_id", "eos_token_id"], len(tokens) - 1)
    return tokenizer_keys(pre=pre, tokens=tokens, token_type=kinds, merges=merges, **ends)
