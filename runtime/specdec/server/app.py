"""The routes."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from datetime import UTC, datetime

from fastapi import FastAPI
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Scope

from specdec.engine import Engine
from specdec.errors import SpecdecError
from specdec.server.admission import AdmissionMiddleware
from specdec.server.callers import API_KEY
from specdec.server.catalog import Source
from specdec.server.errors import ApiError, route_of
from specdec.server.models import Models
from specdec.server.page import page_response
from specdec.server.protocols import anthropic, chat, completions, infill, responses, tokens
from specdec.server.protocols.fields import Json
from specdec.server.request_log import ID_HEADER, IGNORED_HEADER, RequestLog
from specdec.server.response import CountResponder, GenerationResponder, TokensResponder
from specdec.server.service import Service
from specdec.server.settings import ServerSettings

TIDY_SECONDS = 1.0
"""How often idle models and old responses are looked for."""


def create_app(engine: Engine, settings: ServerSettings | None = None) -> FastAPI:
    """An ASGI application that serves `engine`. Closing the engine stays the caller's job."""
    settings = settings or ServerSettings()
    return app_for(Models.of(engine, settings.model_name, settings.aliases), settings)


def app_for(models: Models, settings: ServerSettings) -> FastAPI:
    service = Service(models, settings)

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        tidying = asyncio.create_task(_tidy(service))
        yield
        tidying.cancel()

    # The generated docs pages would load scripts from a CDN.
    app = FastAPI(title="specdec", openapi_url=None, lifespan=lifespan)
    app.state.service = service
    app.add_exception_handler(ApiError, _error_response)
    app.add_exception_handler(HTTPException, _error_response)
    responders = {
        "/v1/chat/completions": GenerationResponder(service, chat.ChatCompletions),
        "/v1/completions": GenerationResponder(service, completions.Completions),
        "/v1/responses": GenerationResponder(service, responses.Responses),
        "/v1/messages": GenerationResponder(service, anthropic.Messages),
        "/infill": GenerationResponder(service, infill.Infill),
        "/v1/responses/input_tokens": CountResponder(service, responses.Responses, responses.token_count),
        "/v1/messages/count_tokens": CountResponder(service, anthropic.Messages, anthropic.token_count),
        "/tokenize": TokensResponder(service, chat.ChatCompletions, tokens.tokenize),
        "/detokenize": TokensResponder(service, chat.ChatCompletions, tokens.detokenize),
    }
    app.router.routes += [Route(path, responder, methods=["POST"]) for path, responder in responders.items()]
    _add_model_routes(app, service)
    _add_stored_responses(app, service)
    _add_operators_routes(app, service)

    app.add_middleware(AdmissionMiddleware, settings=settings)
    if (
        origins := settings.allowed_origins
    ):  # outside the admission, since a browser's preflight carries no key
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=["retry-after", ID_HEADER, IGNORED_HEADER],
        )
    app.add_middleware(RequestLog, route_name=_route_namer(app), count=service.metrics.count_response)
    return app


def _add_model_routes(app: FastAPI, service: Service) -> None:
    models = service.models

    @app.get("/v1/models")
    async def cards() -> Json:
        sources = models.sources.values()
        named = [
            _card(service, source, name) for source in sources for name in (source.name, *source.aliases)
        ]
        return {"object": "list", "data": named, "has_more": False}

    @app.get("/v1/models/{name:path}")
    async def card(name: str) -> Json:
        return _card(service, models.find(name), name)

    @app.get("/tokenizer_info")
    async def tokenizer_info(model: str | None = None) -> Json:
        async with models.use(models.find(model)) as engine:
            return tokens.tokenizer_info(engine.tokenizer)

    @app.get("/")
    async def page() -> Response:
        return page_response()


def _add_stored_responses(app: FastAPI, service: Service) -> None:
    """Such a request has no body to name its caller. It needs the same API key, and the secret id."""

    @app.api_route("/v1/responses/{id}", methods=["GET", "DELETE"])
    async def stored_response(id: str, request: Request) -> Response:
        api_key = request.scope[API_KEY]
        if not (stored := id.startswith("resp_") and service.store.get(id, api_key)):
            raise responses.not_stored(id, "id", 404)
        if request.method == "DELETE":
            service.store.delete(id, api_key)
            return JSONResponse({"id": id, "object": "response", "deleted": True})
        if request.query_params.get("stream") == "true":
            raise ApiError(
                400, "A stored response cannot be streamed again. Leave stream out.", param="stream"
            )
        return StreamingResponse(iter(stored.reply), media_type="application/json")


def _add_operators_routes(app: FastAPI, service: Service) -> None:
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

    @app.post("/reload")
    async def reload(request: Request) -> Response:
        """It takes no path: only the operator's command line and file say what is loaded."""
        service.check_ready()
        await service.uploads.read(request)  # which keeps out what another site's page may send unasked
        try:
            outcomes = await asyncio.shield(service.models.reload())
        except ApiError:
            raise
        except SpecdecError as error:
            raise ApiError(409, f"Nothing was changed. {error}", code="not_reloaded") from error
        return JSONResponse({"models": outcomes}, 409 if "failed" in outcomes.values() else 200)


def _card(service: Service, source: Source, name: str) -> Json:
    """Of a model that is not loaded, only its manifest is known."""
    engine, longest = service.models.engines.get(source.name), source.manifest.target.context_length
    context_length = (
        engine.context_length if engine else min(longest, source.load.get("max_context", longest))
    )
    card = {
        "id": name,
        "object": "model",
        "created": service.started,
        "owned_by": "specdec",
        "root": source.name,
        "loaded": engine is not None,
        "context_length": context_length,
        # What Anthropic's clients read.
        "type": "model",
        "display_name": name,
        "created_at": datetime.fromtimestamp(service.started, UTC).isoformat(),
        "lifecycle": "active",
        "max_input_tokens": context_length,
    }
    if engine is None:
        return card
    return card | {
        "chat": engine.tokenizer.has_chat_template,
        "tools": engine.tokenizer.takes_tools,
        "images": engine.takes_images,
        "infill": engine.fills_middle,
        "provider": engine.provider,
        "kernel": engine.kernel,
        "reproducible": engine.reproducible,
    }


def _route_namer(app: FastAPI) -> Callable[[Scope], str]:
    routes = [route for route in app.routes if isinstance(route, Route)]
    return lambda scope: next((r.path_format for r in routes if r.path_regex.match(route_of(scope))), "other")


async def _tidy(service: Service) -> None:
    while True:
        await asyncio.sleep(TIDY_SECONDS)
        service.models.unload_idle()
        service.store.drop_expired()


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
