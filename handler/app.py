"""The FastAPI app, the same under uvicorn and under Lambda."""

from fastapi import FastAPI

from batch.depot import Depot
from emberline.service import Service
from handler.auth import KeyCheck
from handler.console import console_routes
from handler.errors import handle_errors
from handler.routes.batches import batch_routes
from handler.routes.files import file_routes, upload_routes
from handler.routes.inference import inference_routes


def create_app(service: Service, depot: Depot, *, exposed: bool = False) -> FastAPI:
    """`exposed` says that strangers may reach it, so that having no key is a mistake."""
    app = FastAPI(title="Emberline", docs_url=None, redoc_url=None)
    for router in (inference_routes(service), file_routes(depot), upload_routes(depot), batch_routes(depot)):
        app.include_router(router)
    app.include_router(console_routes())
    handle_errors(app)
    app.add_middleware(KeyCheck, settings=depot.settings, exposed=exposed)
    return app
