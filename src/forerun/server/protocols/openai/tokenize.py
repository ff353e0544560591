"""/tokenize and /detokenize"""

from forerun.server.http.errors import ApiError
from forerun.server.http.responses import Json
from forerun.server.protocols.openai.schemas import DetokenizeBody, TokenizeBody
from forerun.server.service import Service


def tokenize(service: Service, body: TokenizeBody) -> Json:
    tokenizer = service.input_processor.tokenizer
    if body.messages is not None and body.prompt is None:
        text = service.conversations.render(body.messages, body)
        tokens = tokenizer.encode(text, bool(body.add_special_tokens))
    elif body.prompt is not None and body.messages is None:
        tokens = tokenizer.encode(body.prompt, body.add_special_tokens is not False)
    else:
        raise ApiError(400, "Give either prompt or messages.")
    pieces = service.token_labels.pieces
    return {
        "count": len(tokens),
        "max_model_len": service.input_processor.max_model_len,
        "tokens": tokens,
        "token_strs": [pieces[token] for token in tokens] if body.return_token_strs else None,
    }


def detokenize(service: Service, body: DetokenizeBody) -> Json:
    service.input_processor.check_ids("tokens", body.tokens)
    return {"prompt": service.input_processor.tokenizer.decode(body.tokens)}
