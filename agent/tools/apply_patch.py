"""`apply_patch`: changes to any number of files, in the envelope that OpenAI's models know."""

from agent.items import Json
from agent.model import Provider
from agent.patch.envelope import parse
from agent.tools.editing import Draft, Editor
from agent.tools.tool import field, function, table

_DESCRIPTION = """Edit files; all of a patch applies or none. The format:
*** Begin Patch
*** Add File: new.py
+each line
*** Update File: old.py
*** Move to: optional.py
@@ def optional_line_to_seek_first():
 context, about 3 lines
-removed
+added
*** Delete File: gone.py
*** End Patch"""


class ApplyPatch(Editor):
    definition = function(
        "apply_patch", _DESCRIPTION, table("input", input=field("string", "The whole patch"))
    )

    def offer(self, provider: Provider) -> Json | None:
        if provider.edit_tools:
            return None
        if provider.dialect.freeform_patch:
            return {"type": "custom", "name": "apply_patch", "description": _DESCRIPTION}
        return self.definition

    def edit(self, draft: Draft, arguments: Json) -> None:
        for section in parse(arguments["input"]):
            draft.apply(section)
