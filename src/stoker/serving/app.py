"""The endpoints. Each is there for every model, and says so where the model cannot do what it asks."""

import asyncio
import base64
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from stoker.runtime.errors import InputError
from stoker.serving.answers import Answers
from stoker.serving.prompts import Prompter
from stoker.serving.protocol import ApiError, ChatBody, CompletionBody, EmbeddingBody, PredictionBody, json_response
from stoker.serving.worker import Worker, as_api_error

_ENDPOINTS = {"generator": "/v1/chat/completions or /v1/completions", "embed": "/v1/embeddings", "classify": "/predict"}
"""By the attribute that a kind of model has for them."""


def create_app(model: Any, worker: Worker) -> FastAPI:
    """For a `ModelKind`, which is loaded here so that a fault in it shows before the first request."""
    able = [name for name in _ENDPOINTS if hasattr(type(model), name)]
    if not able:
        raise InputError(f"{model.settings.model} is {model.noun}, and only text is served. Use `stoker predict`.")
    prompter = Prompter(model) if worker.generator else None
    if prompter is None:
        getattr(model, able[0])(["Hello"])
    # A local path is not for clients to see.
    path = Path(model.settings.model).expanduser()
    name = path.resolve().name if path.exists() else model.settings.model
    described = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "stoker"}
    app = FastAPI(openapi_url=None, redirect_slashes=False)

    def require(ability: str) -> None:
        if ability not in able:
            raise ApiError(404, f"{name} is {model.noun}. Use {_ENDPOINTS[able[0]]}.", "unsupported_endpoint")

    async def answers(request: Request, parse: Callable[[bytes], Any], read: Callable[..., Any]) -> Any:
        require("generator")
        content, loop = await request.body(), asyncio.get_running_loop()

        def prepare() -> Answers:
            body = parse(content)
            return Answers(worker, name, body, read(prompter, body), loop)

        return await asyncio.to_thread(prepare)  # A long prompt or a large schema would hold up every stream.

    app.add_route("/v1/chat/completions", partial(answers, parse=ChatBody.parse, read=Prompter.of_chat), ["POST"])
    app.add_route(
        "/v1/completions", partial(answers, parse=CompletionBody.parse, read=Prompter.of_completion), ["POST"]
    )

    @app.post("/v1/embeddings")
    async def embeddings(request: Request) -> Response:
        require("embed")
        body = EmbeddingBody.parse(await request.body())
        vectors, tokens = await worker.call(partial(model.embed, body.input, body.input_type))
        if body.dimensions not in (None, vectors.shape[1]):
            raise ApiError(400, f"This model's embeddings have {vectors.shape[1]} dimensions.", param="dimensions")
        rows = vectors.float().cpu().numpy().astype("<f4")
        encoded = rows.tolist() if body.encoding_format == "float" else [base64.b64encode(row).decode() for row in rows]
        data = [{"object": "embedding", "index": index, "embedding": row} for index, row in enumerate(encoded)]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return json_response({"object": "list", "data": data, "model": name, "usage": usage})

    @app.post("/predict")
    async def predict(request: Request) -> Response:
        require("classify")
        body = PredictionBody.parse(await request.body())
        return json_response({"predictions": await worker.call(partial(model.classify, body.inputs))})

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [described]})

    @app.get("/v1/models/{asked:path}")
    async def one_model(asked: str) -> Response:
        if asked != name:
            raise ApiError(404, f"The one model here is {name}.", "model_not_found")
        return json_response(described)

    @app.get("/health")
    async def health() -> Response:
        return json_response({"status": "ok"})

    for kind in (ApiError, HTTPException, InputError, Exception):
        app.add_exception_handler(kind, _error_response)
    return app


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.scope['path']:.200}.")
    return (error if isinstance(error, ApiError) else as_api_error(error)).response()
