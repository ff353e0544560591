"""/tokenize and /detokenize, in vLLM's shape."""

from forerun.chat.chat_request import Json
from forerun.errors import RequestError
from forerun.server.protocols.openai.chat import chat_request
from forerun.server.protocols.openai.request_params import check_body
from forerun.server.protocols.openai.schemas import DetokenizeBody, TokenizeBody
from forerun.server.protocols.served_model import ServedModel


def tokenize(model: ServedModel, body: TokenizeBody, limit: int | None = None) -> Json:
    """The reply of /tokenize. A text of more than `limit` tokens is refused."""
    check_body(model, body)
    tokenizer = model.tokenizer
    if body.messages is not None and body.prompt is None:
        request = chat_request(body.messages, body)
        prompt = model.chat.prompt(request, limit)
        tokens = tokenizer.encode(
            prompt.text, request.add_special_tokens, prompt.literal, limit=limit
        )
    elif body.prompt is not None and body.messages is None:
        tokens = tokenizer.encode(body.prompt, body.add_special_tokens is not False, limit=limit)
    else:
        raise RequestError("Give either prompt or messages.")
    return {
        "count": len(tokens),
        "max_model_len": model.input_processor.max_model_len,
        "tokens": tokens,
        "token_strs": list(map(tokenizer.piece, tokens)) if body.return_token_strs else None,
    }


def detokenize(model: ServedModel, body: DetokenizeBody) -> Json:
    check_body(model, body)
    model.input_processor.check_ids("tokens", body.tokens)
    return {"prompt": model.tokenizer.decode(body.tokens)}
