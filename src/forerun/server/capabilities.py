"""/v1/capabilities: what this server is and can do, and how its drafters fare just now."""

from forerun import __version__
from forerun.server.http.responses import Json
from forerun.server.protocols.openai.fields import HARMLESS, ONLY_AT
from forerun.server.protocols.openai.schemas import Body, ChatBody, CompletionBody, EmbeddingBody
from forerun.server.service import Service
from forerun.speculation.speculator import Speculator
from forerun.speculation.stats import DrafterStats

_BODIES: dict[str, type[Body]] = {
    "completions": CompletionBody,
    "chat": ChatBody,
    "embeddings": EmbeddingBody,
}
_LIMITS = (
    "max_body_bytes",
    "max_body_items",
    "max_prompts",
    "max_n",
    "max_stop_strings",
    "max_bad_words",
    "max_stop_length",
    "max_queued",
)


def capabilities(service: Service) -> Json:
    engine = service.engine
    config, speculator, pool = engine.config, engine.speculator, engine.scheduler.pool
    names = [drafter.name for drafter in speculator.drafter_set.all()]
    # The engine's thread adds to these, so they are copied in one go.
    stats = dict(speculator.monitor.stats.drafters)
    return {
        "version": __version__,
        "model": {
            "names": service.names,
            "weights": engine.target.weight_format,
            "vocab_size": service.input_processor.vocab_size,
            "chat": service.input_processor.tokenizer.chat_template.source is not None,
            "automatic_tool_choice": service.conversations.tool_format is not None,
            "reasoning": service.conversations.reasons,
            "embeddings": config.task == "embed",
            "sampling_defaults": service.input_processor.model_defaults(),
        },
        "backend": engine.runner.backend.description,
        "speculation": {
            "num_speculative_tokens": config.num_speculative_tokens,
            "acceptance_rule": config.spec_decoding_acceptance_method,
            "estimated_speedup": speculator.monitor.stats.speedup,
            "drafters": [
                _drafter(speculator, name, stats.get(name) or DrafterStats(), name in names)
                for name in dict.fromkeys([*names, *stats])
            ],
        },
        "limits": {
            "max_model_len": service.input_processor.max_model_len,
            "max_num_seqs": config.max_num_seqs,
            "max_logprobs": config.max_logprobs,
            "kv_cache_tokens": pool.count * pool.block_size,
            **{name: getattr(service.config, name) for name in _LIMITS},
        },
        "fields": {
            **{route: sorted(body.model_fields) for route, body in _BODIES.items()},
            "without_effect": sorted(HARMLESS),
            "unsupported": sorted(ONLY_AT),
        },
    }


def _drafter(speculator: Speculator, name: str, stats: DrafterStats, is_loaded: bool) -> Json:
    breaker = speculator.monitor.breakers.get(name)
    state = "suspended" if breaker and breaker.engaged else "active"
    return {
        "name": name,
        "state": state if is_loaded else "failed",
        "num_draft_tokens": stats.proposed,
        "num_accepted_draft_tokens": stats.accepted,
        "estimated_speedup": speculator.monitor.stats.speedup_of(stats),
    }
