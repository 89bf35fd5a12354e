"""A checkpoint goes on only with the `lora` that it was saved with. A trained model goes on with any."""

import pytest

from rollcall.spec.lineage import parent_of

pytestmark = pytest.mark.slow
RANK_8 = ("--set", "lora.rank=8")


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ((), RANK_8, "trained without `lora`"),
        (RANK_8, (), "trained with `lora: {rank: 8, alpha: 32}`"),
        (RANK_8, ("--set", "lora.rank=16"), "trained with `lora: {rank: 8, alpha: 32}`"),
        (RANK_8, (*RANK_8, "--set", "lora.alpha=16"), "trained with `lora: {rank: 8, alpha: 32}`"),
    ],
)
def test_another_lora_is_refused_before_the_queue_and_the_advice_works(site, old, new, words):
    (parent,), longer = site.train(steps=(12, 24), flags=old), (*new, "--set", "steps=48")
    for way in (("--continue",), ("--set", f"from={parent}@12")):
        refusal = site.rollcall("submit", *longer, *way, status=1)
        assert words in refusal and f"`from: {parent}`" in refusal
    assert list(site.ledger.jobs) == [parent]
    site.rollcall("submit", *longer, "--set", f"from={parent}")
    assert parent_of(site.specs()[0]).how == "chained"


def test_the_same_lora_goes_on_and_its_default_alpha_is_no_edit(site):
    (parent,) = site.train(steps=(12, 24), flags=RANK_8)
    assert site.project.plan(*RANK_8, "--set", "lora.alpha=32")[0]["id"] == parent
    site.rollcall("submit", *RANK_8, "--set", "lora.alpha=32", "--set", "steps=48", "--set", "lr=1e-4", "--continue")
    assert (parent_of(site.specs()[0]).how, parent_of(site.specs()[0]).job) == ("continued", parent)
