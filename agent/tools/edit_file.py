"""`edit_file` and `write_file`, for models that are poor at patches."""

from agent.items import Json
from agent.model import Provider
from agent.tools.editing import Draft, Editor
from agent.tools.tool import field, function, table

_TEXT = field("string")


class EditFile(Editor):
    definition = function(
        "edit_file",
        "Replace exact text, which must occur once unless `all`.",
        table("path", "old", "new", path=_TEXT, old=_TEXT, new=_TEXT, all=field("boolean")),
    )

    def offer(self, provider: Provider) -> Json | None:
        return self.definition if provider.edit_tools else None

    def edit(self, draft: Draft, arguments: Json) -> None:
        draft.replace(
            arguments["path"], arguments["old"], arguments["new"], every=arguments.get("all", False)
        )


class WriteFile(Editor):
    definition = function(
        "write_file", "Create or replace a file.", table("path", "content", path=_TEXT, content=_TEXT)
    )

    def offer(self, provider: Provider) -> Json | None:
        return self.definition if provider.edit_tools else None

    def edit(self, draft: Draft, arguments: Json) -> None:
        draft.write(arguments["path"], arguments["content"])
