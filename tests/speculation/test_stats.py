from collections import Counter

from forerun.speculation.stats import DrafterStats, SpeculationStats


def test_a_position_s_rate_says_how_many_drafts_it_rests_on():
    drafter = DrafterStats(
        steps=200,
        proposed=226,
        accepted=71,
        proposed_at=Counter({0: 200, 1: 25, 2: 1}),
        accepted_at=Counter({0: 68, 1: 2, 2: 1}),
    )
    [line] = SpeculationStats(drafters={"medusa": drafter}).describe_drafters()
    assert "71 of 226 accepted (by position 34% of 200, 8% of 25, 100% of 1)" in line
