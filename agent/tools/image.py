"""`view_image`: shows the model a picture from the disk."""

from agent.context.images import ImageError, image_part
from agent.context.items import Json, Output
from agent.tools.tool import Context, ToolError, field, function, table
from policies.paths import resolve

DEFINITION = function(
    "view_image", "Look at a PNG, JPEG, GIF or WebP file.", table("path", path=field("string"))
)


class ViewImage:
    def __init__(self, context: Context) -> None:
        self._context = context

    def read_only(self, arguments: Json) -> bool:
        return True

    def run(self, arguments: Json) -> Output:
        try:
            return [image_part(self._context.box, resolve(arguments["path"], self._context.cwd))]
        except ImageError as error:
            raise ToolError(str(error)) from None
