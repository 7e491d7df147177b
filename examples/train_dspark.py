"""Train a DSpark draft for a small chat model with speculators, on the CPU, and serve it once.

The model answers questions, and the draft learns to predict those answers from its hidden states.
"""

import argparse
import itertools
import math
import random
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from speculators.losses import resolve_loss_config
from speculators.models import DSparkDraftModel
from transformers import AutoConfig, AutoModel, Qwen3Config
from vllm import LLM, SamplingParams

FORMS = """Explain {} to a child.|What should I know about {}?|Write a short story about {}.
Give me three tips on {}.|Why do people care about {}?|Describe the history of {}.
What are common mistakes in {}?|Write an email to a friend about {}."""
TOPICS = """gardening, chess, the ocean, saving money, sleep, running, photography, baking bread,
volcanoes, learning a language, electric cars, the moon, teamwork, recycling, jazz, camping, bees,
public speaking, programming, ancient Rome, nutrition, painting, the weather, job interviews,
libraries, mathematics, friendship, cycling, the internet, dogs, meditation, elections, rivers,
medicine, writing poetry, football, coffee, architecture, trains, farming, cinema, dinosaurs,
time management, solar power, sailing, museums, statistics, travel, the brain, forests"""

BLOCK = 4
DRAFT_VOCABULARY = 4096
TEXTS_IN_A_BATCH, ANCHORS_IN_A_BATCH = 4, 96

Answer = tuple[list[int], int]
"""A whole conversation's tokens, and how many are the prompt's."""


@contextmanager
def serving(model: str, **arguments: Any) -> Iterator[LLM]:
    llm = LLM(model, max_model_len=512, max_num_seqs=64, **arguments)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


def ask(llm: LLM, questions: Sequence[str]) -> list[Any]:
    chats: Any = [[{"role": "user", "content": question}] for question in questions]
    return llm.chat(chats, SamplingParams(temperature=0, max_tokens=128))


def write_answers(model: str, count: int) -> list[Answer]:
    forms = FORMS.replace("\n", "|").split("|")
    questions = [form.format(topic.strip()) for form in forms for topic in TOPICS.split(",")]
    with serving(model) as llm:
        outputs = ask(llm, random.sample(questions, min(count, len(questions))))
    return [
        ([*each.prompt_token_ids, *each.outputs[0].token_ids], len(each.prompt_token_ids))
        for each in outputs
    ]


@torch.no_grad()
def lessons_of(model: str, answers: Sequence[Answer], taps: Sequence[int]) -> Iterator[Any]:
    """Each answer as the arguments of the draft's `forward`."""
    target = AutoModel.from_pretrained(model, dtype=torch.float32)
    target.norm = torch.nn.Identity()  # speculators wants the last state as it is before the norm.
    for number, (tokens, prompt_length) in enumerate(answers):
        places = torch.arange(len(tokens))
        output = target(torch.tensor([tokens]), output_hidden_states=True, use_cache=False)
        yield {
            "hidden_states": torch.cat([output.hidden_states[n][0] for n in taps], 1).bfloat16(),
            "verifier_last_hidden_states": output.last_hidden_state[0].bfloat16(),
            "input_ids": torch.tensor(tokens),
            "loss_mask": (places >= prompt_length) & (places < len(tokens) - 1),
            "document_ids": torch.full_like(places, number),
            "position_ids": places,
        }


def new_draft(model: str, answers: Sequence[Answer], taps: Sequence[int]) -> Any:
    """One layer of the model's width, over the tokens that it uses most."""
    target = AutoConfig.from_pretrained(model)
    copied = ["vocab_size", "hidden_size", "intermediate_size", "max_position_embeddings"]
    copied += ["num_attention_heads", "num_key_value_heads", "head_dim", "rms_norm_eps"]
    layer = Qwen3Config(num_hidden_layers=1, **{key: getattr(target, key) for key in copied})
    uses = Counter(token for tokens, start in answers for token in tokens[start:])
    by_use = sorted(range(target.vocab_size), key=lambda token: -uses[token])
    known = torch.tensor(sorted(by_use[:DRAFT_VOCABULARY]))
    draft: Any = DSparkDraftModel.from_training_args(
        layer,
        t2d=torch.isin(torch.arange(target.vocab_size), known),
        d2t=known - torch.arange(len(known)),
        verifier_name_or_path=model,
        draft_vocab_size=len(known),
        target_layer_ids=list(taps),
        block_size=BLOCK,
        mask_token_id=0,
        markov_rank=64,
        draft_attn_impl="eager",
    )
    return draft.float()


def train(draft: Any, lessons: Sequence[Any], seconds: float) -> None:
    markov = list(draft.markov_head.parameters())
    rest = [p for p in draft.parameters() if p.requires_grad and all(p is not m for m in markov)]
    peaks = 2e-3, 1e-2
    optimizer = torch.optim.AdamW([{"params": rest}, {"params": markov}], fused=True)
    losses = {
        "loss_config": resolve_loss_config("kl_div", "eager"),
        "tv_loss_fn": resolve_loss_config("tv", "eager")["tv"][0],
    }
    started = time.monotonic()
    for step in itertools.count():
        if (done := (time.monotonic() - started) / seconds) >= 1:
            break
        for group, peak in zip(optimizer.param_groups, peaks, strict=True):
            group["lr"] = peak * min(1, (step + 1) / 30) * math.cos(done * math.pi / 2)
        chosen = random.sample(lessons, TEXTS_IN_A_BATCH)
        batch = {key: torch.cat([each[key] for each in chosen])[None] for key in chosen[0]}
        batch = {k: v.float() if v.is_floating_point() else v for k, v in batch.items()}
        _, loss, _ = draft(**batch, **losses, max_anchors=ANCHORS_IN_A_BATCH)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(draft.parameters(), 1.0)
        optimizer.step()
        if step % 100 == 0:
            print(f"step {step}, {done:.0%} of the time: loss {loss.item():.3f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to save the draft")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--answers", type=int, default=300, help="how many to learn from")
    parser.add_argument("--minutes", type=float, default=4, help="how long to train")
    options = parser.parse_args()
    random.seed(0)
    torch.manual_seed(0)

    depth = AutoConfig.from_pretrained(options.model).num_hidden_layers
    taps = depth // 2, depth - 4, depth
    answers = write_answers(options.model, options.answers)
    draft = new_draft(options.model, answers, taps)
    train(draft, list(lessons_of(options.model, answers, taps)), 60 * options.minutes)
    draft.bfloat16().save_pretrained(options.folder)

    spec = {"method": "dspark", "model": str(options.folder)}
    with serving(options.model, speculative_config=spec) as llm:
        (reply,) = ask(llm, ["What is a cairn?"])
        counters: Any = llm.collective_rpc("cairn_statistics")[0]
    answer = reply.outputs[0]
    print(answer.text)
    print(f"{counters['drafts_accepted']} of its {len(answer.token_ids)} tokens were drafts.")


if __name__ == "__main__":
    main()
