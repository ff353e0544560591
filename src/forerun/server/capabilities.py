"""/v1/capabilities: what this server is and can do, and how its drafters fare just now."""

from forerun import __version__
from forerun.server.http.encoding import Json
from forerun.server.protocols.anthropic.schemas import MessagesBody
from forerun.server.protocols.infill.infill import InfillBody
from forerun.server.protocols.openai.dialects import HARMLESS, ONLY_AT
from forerun.server.protocols.openai.schemas import Body, ChatBody, CompletionBody, EmbeddingBody
from forerun.server.protocols.responses.schemas import ResponsesBody
from forerun.server.service import Service
from forerun.speculation.stats import SpeculationStats

_BODIES: dict[str, type[Body]] = {
    "completions": CompletionBody,
    "chat": ChatBody,
    "embeddings": EmbeddingBody,
    "responses": ResponsesBody,
    "messages": MessagesBody,
    "infill": InfillBody,
}
_LIMITS = (
    "max_connections",
    "receive_timeout",
    "send_timeout",
    "max_total_body_bytes",
    "max_body_bytes",
    "max_body_items",
    "max_prompts",
    "max_n",
    "max_stop_strings",
    "max_bad_words",
    "max_stop_length",
    "max_queued",
    "max_reply_size",
    "max_total_reply_size",
    "max_stored_response_bytes",
)


def capabilities(service: Service) -> Json:
    engine, model = service.engine, service.model
    config, stats = engine.config, engine.stats()
    return {
        "version": __version__,
        "model": {
            "names": model.names,
            "adapters": list(model.adapters),
            "weights": engine.target.weight_format,
            "vocab_size": model.input_processor.vocab_size,
            "chat": model.chat.has_template,
            "automatic_tool_choice": model.chat.tool_format is not None,
            "reasoning": model.chat.reasons,
            "infill": model.infill is not None,
            "embeddings": config.task == "embed",
            "sampling_defaults": model.defaults,
        },
        "backend": engine.target.backend.description,
        "speculation": {
            "num_speculative_tokens": config.num_speculative_tokens,
            "acceptance_rule": config.spec_decoding_acceptance_method,
            "estimated_speedup": stats.speculation.speedup,
            "drafters": _drafters(stats.speculation),
        },
        "limits": {
            "max_model_len": model.input_processor.max_model_len,
            "max_num_seqs": config.max_num_seqs,
            "max_logprobs": config.max_logprobs,
            "kv_cache_tokens": stats.kv_tokens,
            **{name: getattr(service.config, name) for name in _LIMITS},
        },
        "fields": {
            **{route: sorted(body.model_fields) for route, body in _BODIES.items()},
            "without_effect": sorted(HARMLESS),
            "unsupported": sorted(ONLY_AT),
        },
    }


def _drafters(speculation: SpeculationStats) -> list[Json]:
    return [
        {
            "name": name,
            "state": stats.state,
            "num_draft_tokens": stats.proposed,
            "num_accepted_draft_tokens": stats.accepted,
            "estimated_speedup": speculation.speedup_of(stats),
        }
        for name, stats in speculation.drafters.items()
    ]
