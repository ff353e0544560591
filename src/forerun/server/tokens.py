"""/tokenize and /detokenize"""

from forerun.server.errors import ApiError
from forerun.server.exchange import Json
from forerun.server.schemas import DetokenizeBody, TokenizeBody
from forerun.server.service import Service


def tokenize(service: Service, body: TokenizeBody) -> Json:
    tokenizer = service.intake.tokenizer
    if body.messages is not None and body.prompt is None:
        text = service.conversations.render(body.messages, body)
        tokens = tokenizer.encode(text, bool(body.add_special_tokens))
    elif body.prompt is not None and body.messages is None:
        tokens = tokenizer.encode(body.prompt, body.add_special_tokens is not False)
    else:
        raise ApiError(400, "Give either prompt or messages.")
    pieces = service.spelling.pieces
    return {
        "count": len(tokens),
        "max_model_len": service.intake.max_model_len,
        "tokens": tokens,
        "token_strs": [pieces[token] for token in tokens] if body.return_token_strs else None,
    }


def detokenize(service: Service, body: DetokenizeBody) -> Json:
    service.intake.check_ids("tokens", body.tokens)
    return {"prompt": service.intake.tokenizer.decode(body.tokens)}
