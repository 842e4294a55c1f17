"""The models that the study trains, each with its data."""

import math
from typing import Any, Protocol

import corpus
import torch
from small_gpt import SmallGpt
from torch import Tensor
from torch.nn.functional import cross_entropy

WARM_UP_SHARE = 0.05
FINAL_LR_SHARE = 0.1
WEIGHT_DECAY = 0.1
MAX_NORM = 1.0


def lr_factor(done: int, steps: int) -> float:
    """A linear warm-up and then a cosine decay, after `done` of a job's steps."""
    warm_up = math.ceil(WARM_UP_SHARE * steps)
    if done < warm_up:
        return (done + 1) / warm_up
    cosine = (1 + math.cos(math.pi * (done - warm_up) / (steps - warm_up))) / 2
    return FINAL_LR_SHARE + (1 - FINAL_LR_SHARE) * cosine


class Task(Protocol):
    lr: float
    trace_stride: int

    def model(self) -> Any: ...

    def loss(self, model: Any, draws: torch.Generator) -> Tensor:
        """The loss on a random training batch."""

    def held_out_loss(self, model: Any) -> float: ...


class Gpt:
    """A language model of two layers and 58,528 weights, trained from scratch. Most rows of the
    embedding get no gradient in a step."""

    lr = 3e-3
    trace_stride = 1
    VOCABULARY, ROWS, LENGTH = 512, 8, 32

    def __init__(self) -> None:
        self.training, self.held_out = corpus.word_streams(self.VOCABULARY)

    def model(self) -> Any:
        return SmallGpt(self.VOCABULARY, self.LENGTH)

    def _logits(self, model: Any, ids: Tensor) -> Tensor:
        return model(ids)

    def _loss_on(self, model: Any, rows: Tensor) -> Tensor:
        return cross_entropy(self._logits(model, rows[:, :-1]).float(), rows[:, 1:].flatten())

    def loss(self, model: Any, draws: torch.Generator) -> Tensor:
        windows = self.training.unfold(0, self.LENGTH + 1, 1)
        starts = torch.randint(len(windows), (self.ROWS,), generator=draws)
        return self._loss_on(model, windows[starts])

    def held_out_loss(self, model: Any) -> float:
        rows = self.held_out.unfold(0, self.LENGTH + 1, self.LENGTH)
        with torch.no_grad():
            total = sum(len(part) * float(self._loss_on(model, part)) for part in rows.split(32))
        return total / len(rows)


class Llama(Gpt):
    """The same task for the Llama of transformers, with two layers and 153,840 weights."""

    VOCABULARY = 1024

    def model(self) -> Any:
        from transformers import LlamaConfig, LlamaForCausalLM

        sizes = {"hidden_size": 48, "intermediate_size": 128, "num_hidden_layers": 2}
        return LlamaForCausalLM(
            LlamaConfig(vocab_size=self.VOCABULARY, num_attention_heads=3, use_cache=False, **sizes)
        )

    def _logits(self, model: Any, ids: Tensor) -> Tensor:
        return model(input_ids=ids).logits.flatten(0, 1)


class Bert:
    """The first layer of all-MiniLM-L6-v2 (sentence-transformers, Apache 2.0), fine-tuned to tell
    the book that a verse is from. It keeps the embeddings of the tokens that the text has."""

    lr = 1e-4
    trace_stride = 31
    NAME, ROWS, LENGTH = "sentence-transformers/all-MiniLM-L6-v2", 8, 20

    def __init__(self) -> None:
        from transformers import AutoTokenizer

        training, held_out = corpus.chapters()
        every = training + held_out
        self.books = sorted({chapter.book for chapter in every})
        verses = [verse for chapter in every for verse in chapter.verses]
        self.labels = torch.tensor(
            [self.books.index(each.book) for each in every for _ in each.verses]
        )
        encoded = AutoTokenizer.from_pretrained(self.NAME)(
            verses, padding=True, truncation=True, max_length=self.LENGTH
        )
        self.tokens, self.ids = torch.tensor(encoded["input_ids"]).unique(return_inverse=True)
        self.trained_on = sum(len(chapter.verses) for chapter in training)

    def model(self) -> Any:
        from transformers import BertForSequenceClassification

        model = BertForSequenceClassification.from_pretrained(
            self.NAME, num_hidden_layers=1, num_labels=len(self.books)
        )
        rows = model.get_input_embeddings().weight[self.tokens].detach()
        model.set_input_embeddings(torch.nn.Embedding.from_pretrained(rows, False, padding_idx=0))
        return model.train()

    def _loss_on(self, model: Any, verses: Tensor) -> Tensor:
        ids = self.ids[verses]
        return model(input_ids=ids, attention_mask=ids != 0, labels=self.labels[verses]).loss

    def loss(self, model: Any, draws: torch.Generator) -> Tensor:
        return self._loss_on(model, torch.randint(self.trained_on, (self.ROWS,), generator=draws))

    def held_out_loss(self, model: Any) -> float:
        with torch.no_grad():
            loss = self._loss_on(model.eval(), torch.arange(self.trained_on, len(self.ids)))
        model.train()
        return float(loss)


TASKS: dict[str, type[Task]] = {"gpt": Gpt, "llama": Llama, "bert": Bert}
