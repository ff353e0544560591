"""Where vLLM scripts look for `SamplingParams`."""

from forerun.sampling.params import SamplingParams

__all__ = ["SamplingParams"]
