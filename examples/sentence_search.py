"""A search over sentences, which branches from shared caches. It needs `plait[pretrained]`.

Each round samples several next sentences for every draft, and keeps the drafts that the model finds
likeliest. A branch continues its draft's cache, so what they have in common is computed once and
stored once. The code is written for one branch, and `plait.map` batches all of a round.
"""

import argparse
from functools import partial
from typing import NamedTuple

import plait
from plait.pretrained import Decoder, sample

LONGEST_SENTENCE = 40


class Draft(NamedTuple):
    ids: list[int]  # The new tokens. The cache lacks the last.
    log_chance: float
    unread: list[int]
    cache: plait.nn.AttentionMemory | None
    has_ended: bool = False


def extend(lm: Decoder, draft: Draft) -> Draft:
    """The draft with one more sentence. The draft itself, and its cache, stay as they are."""
    ids, log_chance, unread, cache, _ = draft
    for _ in range(LONGEST_SENTENCE):
        scores, cache = lm.step(unread, cache)
        log_chances = plait.log_softmax(scores)
        token = sample(scores, temperature=0.8, top_k=40)
        ids, unread = [*ids, token], [token]
        log_chance += float(log_chances.numpy()[token])
        has_ended = token in lm.end_tokens or len(cache) == lm.max_tokens
        if has_ended or lm.decode([token]).rstrip().endswith((".", "!", "?")):
            break
    return Draft(ids, log_chance, unread, cache, has_ended)


def search(lm: Decoder, prompt: list[int], rounds: int, kept: int, branches: int) -> list[Draft]:
    """The best drafts, by the mean log probability of their tokens."""
    cache = lm.step(prompt[:-1])[1] if len(prompt) > 1 else None
    drafts = [Draft([], 0.0, prompt[-1:], cache)]
    for _ in range(rounds):
        ended = [draft for draft in drafts if draft.has_ended]
        going = [draft for draft in drafts if not draft.has_ended]
        longer = plait.map(partial(extend, lm), going * branches)
        distinct = {tuple(draft.ids): draft for draft in ended + longer}.values()
        drafts = sorted(distinct, key=lambda draft: -draft.log_chance / len(draft.ids))[:kept]
    return drafts


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("request", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3, help="how many sentences, at most")
    parser.add_argument("--kept", type=int, default=3, help="drafts after each round")
    parser.add_argument("--branches", type=int, default=6, help="of each draft in a round")
    args = parser.parse_args()
    if min(args.rounds, args.kept, args.branches) < 1:
        parser.error("expected --rounds, --kept and --branches of at least 1")

    plait.seed(0)
    try:
        lm = plait.pretrained.load(args.model, weights="int8")
        prompt = lm.tokenize_chat([{"role": "user", "content": args.request}])
        drafts = search(lm, prompt, args.rounds, args.kept, args.branches)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    for draft in drafts:
        print(f"{draft.log_chance / len(draft.ids):.2f} {lm.decode(draft.ids, special=False)!r}")


if __name__ == "__main__":
    main()
