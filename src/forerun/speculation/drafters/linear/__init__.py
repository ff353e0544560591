"""The default drafter that needs no text of a request: a linear map of hidden states."""
