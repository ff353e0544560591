"""Where vLLM scripts look for `LLM`."""

from forerun.llm import LLM

__all__ = ["LLM"]
