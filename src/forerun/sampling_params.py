"""Where vLLM scripts look for `SamplingParams`."""

from forerun.sampling.params import RequestOutputKind, SamplingParams
from forerun.sampling.structured import StructuredOutputsParams

GuidedDecodingParams = StructuredOutputsParams

__all__ = ["GuidedDecodingParams", "RequestOutputKind", "SamplingParams", "StructuredOutputsParams"]
