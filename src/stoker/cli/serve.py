"""`stoker serve`: its flags, which need neither torch nor FastAPI."""

from dataclasses import dataclass

from stoker.options import option
from stoker.runtime.errors import require
from stoker.settings import ModelUseSettings
from stoker.tasks.text import CHAT_TOKENS, SystemTurnSettings, ToolSettings


@dataclass(frozen=True, kw_only=True)
class ServeSettings(ToolSettings, SystemTurnSettings, ModelUseSettings):
    """Serve a model over HTTP, with OpenAI's API. If STOKER_API_KEY is set, requests must give it as their key."""

    example = "runs/support --port 8000"
    heading = "Serving"
    main_flags = ("port", "host", "system", "tools")

    host: str = option(
        "127.0.0.1", "The address to listen on. Any but loopback needs STOKER_API_KEY.", metavar="ADDRESS"
    )
    port: int = option(8000, "The port to listen on; 0 takes a free one.", at_least=0, at_most=65535)
    max_new_tokens: int = option(CHAT_TOKENS, "Longest answer to a request that sets no limit.", at_least=1)
    batch_size: int = option(16, "Answers that are generated at once.", at_least=1)
    queue_size: int = option(64, "Further requests that may wait. More are refused with status 429.", at_least=0)
    chat: bool | None = option(None, "Each endpoint says how its input is read.", flag=False)


def run(settings: ServeSettings) -> None:
    require("fastapi", "serve")
    require("uvicorn", "serve")
    from stoker.serving.server import serve

    serve(settings)
