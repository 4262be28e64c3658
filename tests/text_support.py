"""A graph that only its entities' features can complete, and a tiny sentence encoder that needs no network."""

import numpy as np

TOPICS = "moss", "tide", "ember", "quartz", "fern", "comet", "dune", "frost", "maple", "heron", "opal", "thorn"
FILLERS = "the", "a", "small", "large", "old", "new", "of", "about", "paper", "shelf"


def topic_of(name):
    return int(name.rpartition("::")[2]) % len(TOPICS)


def library_triples(papers=300, seed=0):
    """Each paper is filed on the shelf of its topic, and cites a random paper. So no path tells its shelf."""
    generator = np.random.default_rng(seed)
    filed = [(f"paper::{n}", "filed on", f"shelf::{n % len(TOPICS)}") for n in range(papers)]
    return filed + [
        (f"paper::{n}", "cites", f"paper::{other}") for n, other in enumerate(generator.permutation(papers))
    ]


def vector_of(name):
    """Papers and shelves have vectors of different widths, in which the topic is plain."""
    width, generator = 16 if name.startswith("paper") else 12, np.random.default_rng(list(name.encode()))
    return np.eye(width)[topic_of(name)] + 0.1 * generator.normal(size=width)


def text_of(name):
    words = np.random.default_rng(list(name.encode())).choice(FILLERS, 2)
    return f"{name.partition('::')[0]}, {' '.join(words)} {TOPICS[topic_of(name)]}"


def build_encoder(folder, seed=0, longest=16):
    import torch
    from sentence_transformers import SentenceTransformer
    from transformers import BertConfig, BertModel, BertTokenizer

    words = "[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ",", *TOPICS, *FILLERS
    torch.manual_seed(seed)
    shape = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    BertModel(BertConfig(vocab_size=len(words), max_position_embeddings=longest, **shape)).save_pretrained(
        folder / "bert"
    )
    tokenizer = BertTokenizer({word: number for number, word in enumerate(words)}, model_max_length=longest)
    tokenizer.save_pretrained(folder / "bert")
    SentenceTransformer(str(folder / "bert"), device="cpu").save(str(folder / "encoder"), create_model_card=False)
    return folder / "encoder"
