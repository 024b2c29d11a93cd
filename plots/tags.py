"""The training scripts' tags, and other programs' names for the same curves."""

import re
from collections.abc import Collection

EPISODE_RETURN_TAG = "charts/episodic_return"
EPISODE_LENGTH_TAG = "charts/episodic_length"
MEAN_RETURN_TAG = "charts/mean_return_100"
BEST_RETURN_TAG = "charts/best_mean_return"
EPSILON_TAG = "charts/epsilon"
SPEED_TAG = "charts/SPS"
EVAL_RETURN_TAG = "eval/mean_return"
Q_BIAS_TAG = "eval/q_bias"
UNNAMED_TAG = "Value"  # TensorBoard's CSV export does not say which tag it holds, and neither does --value-column.

# Stable-Baselines3's name, and then the course's.
TAG_ALIASES = {
    MEAN_RETURN_TAG: ["rollout/ep_rew_mean", "Train_AverageReturn"],
    EVAL_RETURN_TAG: ["eval/mean_reward", "Eval_AverageReturn"],
}
KNOWN_TAGS = [
    EPISODE_RETURN_TAG,
    EPISODE_LENGTH_TAG,
    MEAN_RETURN_TAG,
    BEST_RETURN_TAG,
    EPSILON_TAG,
    SPEED_TAG,
    EVAL_RETURN_TAG,
    Q_BIAS_TAG,
    UNNAMED_TAG,
    *TAG_ALIASES[MEAN_RETURN_TAG],
    *TAG_ALIASES[EVAL_RETURN_TAG],
]
# The entire tag must match: reward_loss and std_return are not returns.
RETURN_TAG_PATTERN = (
    r"(.*/)?((train|mean|avg|average|total|episode|episodic|ep)[_ ]?)*(return|reward|rew|score)s?([_ ]mean)?"
)


def normalize_tag(tag: str) -> str:
    """Restore a known tag whose case was changed, or whose slash was replaced to make a file name."""
    spellings = {known.lower().replace("/", "_"): known for known in KNOWN_TAGS}
    return spellings.get(tag.lower().replace("/", "_"), tag)


def find_tag_aliases(tags: Collection[str]) -> dict[str, str]:
    """For each native return tag that an external log lacks, the log's tag for that curve."""
    aliases = {
        native_tag: alias
        for native_tag, names in TAG_ALIASES.items()
        for alias in names
        if alias in tags and native_tag not in tags
    }
    if aliases or {EPISODE_RETURN_TAG, MEAN_RETURN_TAG, EVAL_RETURN_TAG} & set(tags):
        return aliases
    candidates = [tag for tag in tags if tag == UNNAMED_TAG or re.fullmatch(RETURN_TAG_PATTERN, tag, re.IGNORECASE)]
    if len(candidates) != 1:
        return {}
    is_evaluation = candidates[0].lower().startswith(("eval", "test"))
    return {EVAL_RETURN_TAG if is_evaluation else MEAN_RETURN_TAG: candidates[0]}
