"""The routes."""

from datetime import UTC, datetime

from fastapi import FastAPI
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from specdec.engine import Engine
from specdec.server.admission import AdmissionMiddleware
from specdec.server.errors import ApiError
from specdec.server.page import page_response
from specdec.server.protocols import anthropic, chat, completions, responses, tokens
from specdec.server.protocols.fields import Json
from specdec.server.response import CountResponder, GenerationResponder, TokensResponder
from specdec.server.service import Service
from specdec.server.settings import ServerSettings


def create_app(engine: Engine, settings: ServerSettings | None = None) -> FastAPI:
    """An ASGI application that serves `engine`. Closing the engine stays the caller's job."""
    service = Service(engine, settings or ServerSettings())
    app = FastAPI(title="specdec", openapi_url=None)  # the generated docs pages load scripts from a CDN
    app.state.service = service
    app.add_exception_handler(ApiError, _error_response)
    app.add_exception_handler(HTTPException, _error_response)
    responders = {
        "/v1/chat/completions": GenerationResponder(service, chat.ChatCompletions),
        "/v1/completions": GenerationResponder(service, completions.Completions),
        "/v1/responses": GenerationResponder(service, responses.Responses),
        "/v1/messages": GenerationResponder(service, anthropic.Messages),
        "/v1/responses/input_tokens": CountResponder(service, responses.Responses, responses.token_count),
        "/v1/messages/count_tokens": CountResponder(service, anthropic.Messages, anthropic.token_count),
        "/tokenize": TokensResponder(service, tokens.tokenize),
        "/detokenize": TokensResponder(service, tokens.detokenize),
    }
    app.router.routes += [Route(path, responder, methods=["POST"]) for path, responder in responders.items()]
    card = {
        "id": service.model_name,
        "object": "model",
        "created": service.started,
        "owned_by": "specdec",
        "context_length": engine.context_length,
        "chat": engine.tokenizer.has_chat_template,
        "tools": engine.tokenizer.takes_tools,
        "provider": engine.provider,
        "kernel": engine.kernel,
        "reproducible": engine.reproducible,
        # What Anthropic's clients read.
        "type": "model",
        "display_name": service.model_name,
        "created_at": datetime.fromtimestamp(service.started, UTC).isoformat(),
        "lifecycle": "active",
        "max_input_tokens": engine.context_length,
    }

    @app.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [card], "has_more": False}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Json:
        service.check_model(name)
        return card

    @app.get("/tokenizer_info")
    async def tokenizer_info() -> Json:
        return tokens.tokenizer_info(engine.tokenizer)

    @app.get("/health")
    async def health() -> Json:
        return {"status": "ok"}

    @app.get("/ready")
    async def ready() -> Json:
        service.check_ready()
        return {"status": "ready"}

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/")
    async def page() -> Response:
        return page_response()

    paths = {route.path for route in app.routes if isinstance(route, Route)}
    app.add_middleware(AdmissionMiddleware, service=service, routes=paths)
    if origins := service.settings.allowed_origins:  # outermost, since a browser's preflight carries no key
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["retry-after"],
        )
    return app


async def _error_response(request: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        return ApiError.of(error).response(request.scope)
    message = (
        f"{error.detail}: {request.method} {request.scope['path']!r:.80}. "
        "POST to /v1/chat/completions, /v1/completions, /v1/responses or /v1/messages, or GET /v1/models."
    )
    response = ApiError(error.status_code, message).response(request.scope)
    response.headers.update(error.headers or {})
    return response
