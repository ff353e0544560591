"""What a request asks of sampling, and how that becomes each row's `SamplingMetadata`."""
