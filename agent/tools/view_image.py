"""`view_image`: shows the model a picture from the disk."""

from agent.context.images import ImageError, image_part
from agent.items import Json, Output
from agent.model import Provider
from agent.tools.tool import Action, Context, Tool, ToolError, field, function, table
from policies.paths import resolve


class ViewImage(Tool):
    definition = function(
        "view_image", "Look at a PNG, JPEG, GIF or WebP file.", table("path", path=field("string"))
    )

    def __init__(self, context: Context) -> None:
        self._context = context

    def offer(self, provider: Provider) -> Json | None:
        return self.definition if provider.dialect.images else None

    def parallel(self, arguments: Json) -> bool:
        return True

    def prepare(self, arguments: Json) -> Action:
        path = resolve(arguments["path"], self._context.cwd)
        return Action(lambda _: self._read(path), changes=False)

    def _read(self, path: str) -> Output:
        try:
            return [image_part(self._context.box, path)]
        except ImageError as error:
            raise ToolError(str(error)) from None
