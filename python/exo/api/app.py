"""Puts the routes, the error handlers and the guard together."""

from collections.abc import Sequence

from fastapi import FastAPI
from starlette.types import ASGIApp

import exo_rs
from exo.api import dashboard, errors, markdown, openapi
from exo.api.body import Receiver
from exo.api.dialects import (
    chat,
    claude,
    completions,
    embeddings,
    images,
    ollama,
    ollama_models,
    ollama_settings,
    rerank,
    responses,
    tokenize,
)
from exo.api.guard import Guard
from exo.api.lanes import Lanes
from exo.api.metrics import Metrics
from exo.api.routes import cluster, image_store, instances, model_settings, models, traces


def create_app(
    node: exo_rs.Node, *, api_host: str, api_key: str | None, origins: Sequence[str]
) -> ASGIApp:
    app = FastAPI(
        title="exo",
        version=exo_rs.__version__,
        # FastAPI's pages load their scripts from the internet.
        docs_url=None,
        redoc_url=None,
        # FastAPI's telemetry can record request bodies, which hold prompts.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.node = node
    app.state.receiver = Receiver()
    app.state.lanes = Lanes()
    app.state.metrics = Metrics()
    app.state.renderer = markdown.Renderer()
    errors.install(app)
    openapi.install(app, needs_key=bool(api_key))
    dialects = (chat, completions, responses, embeddings, rerank, images, claude, tokenize)
    for module in (*dialects, cluster, instances, models, model_settings, image_store, traces):
        app.include_router(module.router)
    ollamas = (ollama.router, ollama_models.router, ollama_settings.router)
    for router in (*ollamas, embeddings.ollama_router):
        app.include_router(router, prefix="/ollama/api")
        # Clients add /api or /v1 to base URLs that end in either.
        for alias in ("/api", "/ollama/api/api", "/ollama/api/v1"):
            app.include_router(router, prefix=alias, include_in_schema=False)
    app.include_router(markdown.router)
    dashboard.add_documentation(app)
    app.router.default = dashboard.Site.from_environment(otherwise=app.router.default)
    return Guard(app, api_host=api_host, api_key=api_key, origins=origins)
