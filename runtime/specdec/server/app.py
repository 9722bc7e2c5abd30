"""The routes."""

from fastapi import FastAPI
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from specdec.engine import Engine
from specdec.server.admission import AdmissionMiddleware
from specdec.server.errors import ApiError
from specdec.server.page import page_response
from specdec.server.protocols.openai.replies import ChatReply, CompletionReply, Json
from specdec.server.protocols.openai.requests import chat_request, completion_request
from specdec.server.response import Responder
from specdec.server.service import Service
from specdec.server.settings import ServerSettings


def create_app(engine: Engine, settings: ServerSettings | None = None) -> FastAPI:
    """An ASGI application that serves `engine`. Closing the engine stays the caller's job."""
    service = Service(engine, settings or ServerSettings())
    app = FastAPI(title="specdec", openapi_url=None)  # the generated docs pages load scripts from a CDN
    app.state.service = service
    app.add_middleware(AdmissionMiddleware, service=service)
    app.add_exception_handler(ApiError, _error_response)
    app.add_exception_handler(HTTPException, _error_response)
    app.router.routes += [
        Route("/v1/chat/completions", Responder(service, chat_request, ChatReply), methods=["POST"]),
        Route("/v1/completions", Responder(service, completion_request, CompletionReply), methods=["POST"]),
    ]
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
    }

    @app.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Json:
        service.check_model(name)
        return card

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

    return app


async def _error_response(request: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        return ApiError.of(error).response()
    message = (
        f"{error.detail}: {request.method} {request.scope['path']!r:.80}. "
        "POST to /v1/chat/completions or /v1/completions, or GET /v1/models."
    )
    response = ApiError(error.status_code, message).response()
    response.headers.update(error.headers or {})
    return response
