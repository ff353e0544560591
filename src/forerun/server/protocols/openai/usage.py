"""A reply's counts, summed over its prompts and choices."""

from collections import Counter
from collections.abc import Collection
from dataclasses import asdict
from itertools import zip_longest
from typing import Any

from forerun.outputs import RequestOutput, SpecDecodeMetrics
from forerun.sampling.params import SamplingParams
from forerun.server.protocols.served_model import ServedModel


def usage(
    outputs: Collection[RequestOutput], params: SamplingParams, reasoning_tokens: int | None
) -> dict[str, Any]:
    """A reply's `usage`. A prompt counts once, however many choices it has."""
    prompt = sum(len(output.prompt_token_ids) for output in outputs)
    completion = sum(len(answer.token_ids) for output in outputs for answer in output.outputs)
    counts = {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(o.num_cached_tokens for o in outputs)},
    }
    details = {} if reasoning_tokens is None else {"reasoning_tokens": reasoning_tokens}
    if params.prediction:
        total = _total(outputs)
        accepted = total.accepted_tokens_by_drafter.get("prediction", 0)
        drafted = total.draft_tokens_by_drafter.get("prediction", 0)
        details |= {
            "accepted_prediction_tokens": accepted,
            "rejected_prediction_tokens": drafted - accepted,
        }
    return counts | ({"completion_tokens_details": details} if details else {})


def reply_metrics(
    model: ServedModel, params: SamplingParams, outputs: Collection[RequestOutput]
) -> dict[str, Any]:
    """A reply's `metrics` field, or nothing if the server leaves it out."""
    if model.config.per_request_spec_decode_metrics == "none":
        return {}
    total, length = _total(outputs), params.num_speculative_tokens
    figures = asdict(total) | {
        "mean_acceptance_length": total.mean_acceptance_length,
        "draft_acceptance_rate": total.draft_acceptance_rate,
        # The fixed draft length, or None where it is automatic.
        "num_spec_tokens": model.engine_config.num_speculative_tokens if length is None else length,
    }
    return {"metrics": {"speculative_decoding": figures}}


def _total(outputs: Collection[RequestOutput]) -> SpecDecodeMetrics:
    each = [answer.spec_decode_metrics for output in outputs for answer in output.outputs]
    drafted: Counter[str] = Counter()
    accepted: Counter[str] = Counter()
    for metrics in each:
        drafted.update(metrics.draft_tokens_by_drafter)
        accepted.update(metrics.accepted_tokens_by_drafter)
    columns = zip_longest(*(metrics.acceptance_histogram for metrics in each), fillvalue=0)
    return SpecDecodeMetrics(
        num_spec_steps=sum(metrics.num_spec_steps for metrics in each),
        num_draft_tokens=drafted.total(),
        num_accepted_draft_tokens=accepted.total(),
        acceptance_histogram=[sum(column) for column in columns],
        draft_tokens_by_drafter=dict(drafted),
        accepted_tokens_by_drafter=dict(accepted),
    )
