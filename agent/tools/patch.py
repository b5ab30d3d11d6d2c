"""`apply_patch`: changes to any number of files, in the envelope that OpenAI's models know."""

import re

from agent.context.items import Json
from agent.model import Provider
from agent.patch.envelope import parse
from agent.tools.editing import Draft, Editor
from agent.tools.tool import field, function, table

_HEREDOC = r"""(?s)apply_patch *<< *(['"]?)(\w+)\1 *\n(.*)\n\2"""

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


def sent_as_command(arguments: Json) -> Json | None:
    """The patch in a `shell` call that is nothing else. Some models have learnt to edit this way."""
    command, text = arguments["command"], None
    if isinstance(command, list) and len(command) == 3 and command[1] in ("-c", "-lc"):
        command = command[2]
    if isinstance(command, str):
        text = (found := re.fullmatch(_HEREDOC, command.strip())) and found[3]
    elif len(command) == 2 and command[0] == "apply_patch":
        text = command[1]
    return {"input": text, "workdir": arguments.get("workdir")} if text else None


class ApplyPatch(Editor):
    definition = function(
        "apply_patch", _DESCRIPTION, table("input", input=field("string", "The whole patch"))
    )

    def offer(self, provider: Provider) -> Json | None:
        if provider.dialect.freeform_patch:
            return {"type": "custom", "name": "apply_patch", "description": _DESCRIPTION}
        return self.definition

    def edit(self, draft: Draft, arguments: Json) -> None:
        for section in parse(arguments["input"]):
            draft.apply(section)
