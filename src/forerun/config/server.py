"""The options of the HTTP server. Each is a flag of `forerun serve`."""

import json
import os
from dataclasses import dataclass

from forerun.config.fields import Option, check_options, option
from forerun.errors import OptionError

# vLLM's is read too: a server that was closed under vLLM must not come up open.
KEY_VARIABLES = ("FORERUN_API_KEY", "VLLM_API_KEY")

# vLLM's switches that are accepted, and named in the log, since there is nothing for them to do.
IDLE_SWITCHES = (
    "enable_prompt_tokens_details",
    "disable_frontend_multiprocessing",
    "enable_auto_tool_choice",
)

_CORS_LISTS = ("allowed_origins", "allowed_methods", "allowed_headers")


@dataclass
class ServerConfig:
    host: str = option("127.0.0.1", str, "the address to listen on (default: 127.0.0.1)")
    port: int = option(8000, int, "0 picks a free one (default: 8000)", low=0, high=65535)
    served_model_name: list[str] | None = option(None, list, "the model's names in the API")
    api_key: list[str] | None = option(
        None, list, "clients must send one of these (default: $FORERUN_API_KEY)"
    )
    chat_template: str | None = option(None, str, "a Jinja file, or the template itself")
    response_role: str = option("assistant", str, "the role of chat answers")
    tool_call_parser: str | None = option(
        None,
        str,
        "how the model writes tool calls (default: as its chat template says)",
        choices=("hermes", "llama3_json", "mistral"),
    )
    reasoning_parser: str | None = option(
        None,
        str,
        "both read <think> tags (default: on if the chat template has them)",
        choices=("qwen3", "deepseek_r1", "none"),
    )
    root_path: str = option("", str, "the path prefix that a proxy in front strips")
    ssl_certfile: str | None = option(None, str, "serve HTTPS with this certificate")
    ssl_keyfile: str | None = option(None, str, "the certificate's private key")
    ssl_ca_certs: str | None = option(None, str, "the authorities of clients' certificates")
    ssl_cert_reqs: int = option(
        0, int, "clients' certificates: 0 none, 1 optional, 2 required", low=0, high=2
    )
    allowed_origins: list[str] | None = option(None, list, "CORS origins (default: none)")
    allowed_methods: list[str] | None = option(None, list, "CORS methods (default: all)")
    allowed_headers: list[str] | None = option(None, list, "CORS headers (default: all)")
    allow_credentials: bool = option(False, bool, "allow cookies in CORS requests")

    max_body_bytes: int = option(8 * 2**20, int, "the largest request body", low=1)
    max_body_items: int = option(2**15, int, "the most JSON values a body; a prompt is 1", low=1)
    max_prompts: int = option(2048, int, "the most prompts or inputs a request", low=1)
    max_n: int = option(128, int, "the largest n or best_of", low=1)
    max_stop_strings: int = option(64, int, "the most stop strings a request", low=0)
    max_bad_words: int = option(512, int, "the most bad words a request", low=0)
    max_stop_length: int = option(256, int, "the most characters a stop string or bad word", low=1)
    max_queued: int = option(
        2048, int, "sequences that may wait beyond --max-num-seqs; more get a 429", low=0
    )
    # Each chunk wakes two threads, which take a core from the model for about half a millisecond.
    min_chunk_interval: float = option(
        0.05, float, "least seconds between a stream's chunks; 0 sends every step", low=0
    )
    stall_timeout: float = option(120.0, float, "/health fails after so long in one step", low=0)
    shutdown_timeout: float = option(30.0, float, "seconds to drain after SIGTERM", low=0)

    enable_log_requests: bool = option(False, bool, "log each request's prompt and options")
    disable_log_requests: bool = option(False, bool, "do not log prompts (the default)")
    max_log_len: int | None = option(None, int, "log only so much of each prompt", low=0)
    uvicorn_log_level: str = option(
        "info",
        str,
        "of the HTTP layer's log",
        choices=("critical", "error", "warning", "info", "debug"),
    )
    disable_uvicorn_access_log: bool = option(False, bool, "do not log a line for each request")
    disable_fastapi_docs: bool = option(False, bool, "leave out /docs and /openapi.json")
    per_request_spec_decode_metrics: str = option(
        "summary", str, "speculation figures in each reply", choices=("summary", "none")
    )

    def __post_init__(self) -> None:
        check_options(self)
        for name in _CORS_LISTS:
            setattr(self, name, _without_json(name, getattr(self, name)))
        if self.api_key is None:
            self.api_key = [key for name in KEY_VARIABLES if (key := os.environ.get(name))][:1]
        self.api_key = [key.strip() for key in self.api_key]
        self.root_path = ("/" + self.root_path.strip("/")).rstrip("/")
        uses_tls = self.ssl_keyfile or self.ssl_ca_certs or self.ssl_cert_reqs
        shapes_cors = self.allowed_methods or self.allowed_headers or self.allow_credentials
        faults = {
            "The API key is empty; give one, or leave it out.": "" in self.api_key,
            "host is empty; 0.0.0.0 serves other machines.": not self.host,
            "The TLS options need ssl_certfile too.": uses_tls and not self.ssl_certfile,
            "ssl_cert_reqs needs ssl_ca_certs too.": self.ssl_cert_reqs and not self.ssl_ca_certs,
            "The CORS options need allowed_origins too.": shapes_cors and not self.allowed_origins,
            "Give enable_log_requests or disable_log_requests, not both.": (
                self.enable_log_requests and self.disable_log_requests
            ),
        }
        for message, found in faults.items():
            if found:
                raise OptionError(message)


def _without_json(name: str, values: list[str] | None) -> list[str] | None:
    """vLLM takes these lists as one word of JSON."""
    if not values or not values[0].startswith("["):
        return values
    try:
        listed = json.loads(" ".join(values))
    except (ValueError, RecursionError) as error:
        raise OptionError(f"{name} is not a valid JSON list ({error}).") from None
    return list(Option("", list).checked(name, listed))
