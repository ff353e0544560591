"""The options of the HTTP server. Each is a flag of `forerun serve`."""

import json
import os
import re
from dataclasses import dataclass

from forerun.config.chat import ChatConfig
from forerun.config.fields import Option, option
from forerun.config.foreign import ForeignOptions
from forerun.config.lora import named_adapters
from forerun.errors import OptionError

# vLLM's is read too: a server that was closed under vLLM must not come up open.
KEY_VARIABLES = ("FORERUN_API_KEY", "VLLM_API_KEY")

# The options of vLLM's server that have no counterpart here.
VLLM_OPTIONS = ForeignOptions(
    switches="""
        cohere_is_reasoning_model disable_frontend_multiprocessing enable_auto_tool_choice
        enable_flash_late_interaction enable_log_deltas enable_prompt_tokens_details
        enable_reasoning log_error_stack trust_request_mm_kwargs
    """,
    values="""
        anthropic_disabled_thinking_effort api_server_count cohere_format
        data_parallel_supervisor_port dp_supervisor_probe_failure_threshold
        dp_supervisor_probe_interval_s dp_supervisor_probe_timeout_s log_config_file
    """,
    only_at={
        "enable_offline_docs": (False,),
        "enable_per_request_metrics": (False,),
        "enable_scale_out": (False,),
        "enable_server_load_tracking": (False,),
        "enable_ssl_refresh": (False,),
        "enable_tokenizer_info_endpoint": (False,),
        "fingerprint_mode": ("full", "hash", "none"),
        "fingerprint_value": (),
        "grpc": (False,),
        "grpc_port": (),
        "headless": (False,),
        "middleware": (),
        "prompt_adapters": ([],),
        "tokens_only": (False,),
        "tool_parser_plugin": ("",),
        "tool_server": (),
        "tool_strict_level": ("auto",),
        "trust_request_chat_template": (False,),
    },
    remedies={
        "enable_per_request_metrics": "/metrics has the timings of all requests",
        "enable_server_load_tracking": "/metrics has the load",
        "enable_ssl_refresh": "restart the server when its certificate changes",
        "middleware": "put a proxy in front",
        "tool_parser_plugin": "see --tool-call-parser for the formats that are built in",
        "tool_strict_level": "set strict on each tool, or use tool_choice",
        "trust_request_chat_template": "give the template with --chat-template",
    },
)

_JSON_LISTS = ("allowed_hosts", "allowed_origins", "allowed_methods", "allowed_headers")
_HOST_PATTERN = re.compile(r"([\w*.-]+?)\.?(?::\d+)?", re.ASCII)


@dataclass
class ServerConfig(ChatConfig):
    """The server's options, checked."""

    host: str = option("127.0.0.1", str, "the address to listen on (default: 127.0.0.1)")
    port: int = option(8000, int, "0 picks a free one (default: 8000)", low=0, high=65535)
    uds: str | None = option(None, str, "listen on this Unix socket instead")
    allowed_hosts: list[str] | None = option(
        None, list, "names that clients may use besides localhost; * matches any text"
    )
    served_model_name: list[str] | None = option(None, list, "the model's names in the API")
    lora_modules: list[str] | None = option(
        None, list, "adapters that requests may name as their model: NAME=PATH, or JSON"
    )
    api_key: list[str] | None = option(
        None, list, "clients must send one of these (default: $FORERUN_API_KEY)"
    )
    response_role: str = option("assistant", str, "the role of chat answers")
    root_path: str = option("", str, "the path prefix that a proxy in front strips")
    ssl_certfile: str | None = option(None, str, "serve HTTPS with this certificate")
    ssl_keyfile: str | None = option(None, str, "the certificate's private key")
    ssl_ca_certs: str | None = option(None, str, "the authorities of clients' certificates")
    ssl_cert_reqs: int = option(
        0, int, "clients' certificates: 0 none, 1 optional, 2 required", low=0, high=2
    )
    ssl_ciphers: str | None = option(None, str, "OpenSSL's list of ciphers, for TLS 1.2")
    allowed_origins: list[str] | None = option(None, list, "CORS origins (default: none)")
    allowed_methods: list[str] | None = option(None, list, "CORS methods (default: all)")
    allowed_headers: list[str] | None = option(None, list, "CORS headers (default: all)")
    allow_credentials: bool = option(False, bool, "allow cookies in CORS requests")

    max_connections: int = option(4096, int, "open at once; idle ones make way", low=2)
    receive_timeout: float = option(
        30.0, float, "seconds to send a request's head, and to pause in its body", low=0.01
    )
    send_timeout: float = option(60.0, float, "seconds that a reply may lie unread", low=0.01)
    h11_max_incomplete_event_size: int = option(2**16, int, "the largest head, in bytes", low=1)
    h11_max_header_count: int = option(256, int, "the most headers a request", low=1)
    max_body_bytes: int = option(8 * 2**20, int, "the largest request body", low=1, is_size=True)
    max_total_body_bytes: int = option(
        64 * 2**20, int, "the bodies of all open requests together", low=1, is_size=True
    )
    max_body_items: int = option(2**15, int, "the most JSON values a body; a prompt is 1", low=1)
    max_prompts: int = option(2048, int, "the most prompts or inputs a request", low=1)
    max_n: int = option(128, int, "the largest n or best_of", low=1)
    max_stop_strings: int = option(64, int, "the most stop strings a request", low=0)
    max_bad_words: int = option(512, int, "the most bad words a request", low=0)
    max_stop_length: int = option(256, int, "the most characters a stop string or bad word", low=1)
    max_queued: int = option(
        2048, int, "sequences that may wait beyond --max-num-seqs; more get a 429", low=0
    )
    max_reply_size: int = option(
        2**23, int, "the most tokens in a reply's choices and their prompts; a logprob is 8", low=1
    )
    max_total_reply_size: int = option(
        2**25, int, "the replies of all open requests together", low=1
    )
    max_stored_response_bytes: int = option(
        256 * 2**20, int, "memory for previous_response_id; 0 stores nothing", low=0, is_size=True
    )
    sse_keep_alive_interval: float = option(
        15.0, float, "seconds between signs of life in a silent stream; 0 sends none", low=0
    )
    # Each chunk wakes two threads, which take a core from the model for about half a millisecond.
    min_chunk_interval: float = option(
        0.05, float, "least seconds between a stream's chunks; 0 sends every step", low=0
    )
    stall_timeout: float = option(120.0, float, "/health fails after so long in one step", low=0)
    shutdown_timeout: float = option(30.0, float, "seconds to drain after SIGTERM", low=0)

    enable_log_requests: bool = option(False, bool, "log each request's prompt and options")
    enable_log_outputs: bool = option(False, bool, "log each answer too")
    disable_log_requests: bool = option(False, bool, "do not log prompts (the default)")
    max_log_len: int | None = option(None, int, "log only so much of each prompt", low=0)
    uvicorn_log_level: str = option(
        "info",
        str,
        "of the HTTP layer's log",
        choices=("critical", "error", "warning", "info", "debug", "trace"),
    )
    disable_uvicorn_access_log: bool = option(False, bool, "do not log a line for each request")
    disable_access_log_for_endpoints: str | None = option(
        None, str, "paths to leave out of that log, such as /health,/metrics"
    )
    enable_request_id_headers: bool = option(False, bool, "send X-Request-Id with each reply")
    enable_force_include_usage: bool = option(False, bool, "put usage in every stream")
    return_tokens_as_token_ids: bool = option(False, bool, "the default of that request field")
    disable_fastapi_docs: bool = option(False, bool, "leave out /docs and /openapi.json")
    per_request_spec_decode_metrics: str = option(
        "summary", str, "speculation figures in each reply", choices=("summary", "none")
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        named_adapters(self.lora_modules)
        for name in _JSON_LISTS:
            setattr(self, name, _without_json(name, getattr(self, name)))
        self.api_key = _checked_keys(self.api_key)
        self.allowed_hosts = self.allowed_hosts and _host_patterns(self.allowed_hosts)
        self.root_path = ("/" + self.root_path.strip("/")).rstrip("/")
        uses_tls = self.ssl_keyfile or self.ssl_ca_certs or self.ssl_cert_reqs or self.ssl_ciphers
        shapes_cors = self.allowed_methods or self.allowed_headers or self.allow_credentials
        faults = {
            "host is empty; 0.0.0.0 serves other machines.": not self.host,
            "The TLS options need ssl_certfile too.": uses_tls and not self.ssl_certfile,
            "ssl_cert_reqs needs ssl_ca_certs too.": self.ssl_cert_reqs and not self.ssl_ca_certs,
            "The CORS options need allowed_origins too.": shapes_cors and not self.allowed_origins,
            "enable_log_outputs needs enable_log_requests too.": (
                self.enable_log_outputs and not self.enable_log_requests
            ),
            "Give enable_log_requests or disable_log_requests, not both.": (
                self.enable_log_requests and self.disable_log_requests
            ),
        }
        for message, found in faults.items():
            if found:
                raise OptionError(message)


def _checked_keys(keys: list[str] | None) -> list[str] | None:
    """The API keys, from the option or else the environment.

    A key whose value was lost on the way must not leave the server open.
    """
    remedy = "give one, or leave api_key out"
    variable = next((name for name in KEY_VARIABLES if name in os.environ), None)
    if keys is None and variable:
        keys, remedy = [os.environ[variable]], f"put one in {variable}, or unset it"
    if keys is None:
        return None
    keys = [key.strip() for key in keys]
    if not keys or "" in keys:
        raise OptionError(f"The API key is empty; {remedy}.")
    return keys


def _host_patterns(values: list[str]) -> list[str]:
    """The allowed hosts, in lower case and without ports. Commas separate them too."""
    patterns = []
    for host in (host.strip() for value in values for host in value.split(",")):
        if not (parts := _HOST_PATTERN.fullmatch(host.lower())):
            raise OptionError(
                f"allowed_hosts takes names such as llm.example.com, not {host!r}. Addresses "
                "are always allowed."
            )
        patterns.append(parts[1])
    return patterns


def _without_json(name: str, values: list[str] | None) -> list[str] | None:
    """The list, parsed if it is one word of JSON, which is how vLLM takes it."""
    if not values or not values[0].startswith("["):
        return values
    try:
        listed = json.loads(" ".join(values))
    except (ValueError, RecursionError) as error:
        raise OptionError(f"{name} is not a valid JSON list ({error}).") from None
    return list(Option("", list).checked(name, listed))
