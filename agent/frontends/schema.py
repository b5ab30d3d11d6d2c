"""`--output-schema`: the answer is checked here, whatever the provider promises."""

import json
import re

from jsonschema import Draft202012Validator, SchemaError
from jsonschema.exceptions import best_match
from jsonschema.validators import validator_for
from referencing import Registry
from referencing.exceptions import Unresolvable

from policies import PolicyError

MAX_SCHEMA_BYTES = 1 << 20


class AnswerSchema:
    def __init__(self, path: str) -> None:
        try:
            with open(path, "rb") as file:
                data = file.read(MAX_SCHEMA_BYTES + 1)
            if len(data) > MAX_SCHEMA_BYTES:
                raise ValueError(f"it is over {MAX_SCHEMA_BYTES >> 20} MiB")
            self.schema = json.loads(data)
            if not isinstance(self.schema, dict):
                raise ValueError("it must be a JSON object")
            kind = validator_for(self.schema, Draft202012Validator)
            kind.check_schema(self.schema)
        except (OSError, ValueError, RecursionError, SchemaError) as error:
            problem = error.message if isinstance(error, SchemaError) else error
            raise PolicyError(f"--output-schema {path} is not a usable JSON Schema: {problem}") from None
        self._path = path
        self._validator = kind(self.schema, registry=Registry())  # empty, so that no $ref is fetched

    def validate(self, answer: str) -> str | None:
        try:
            found = best_match(self._validator.iter_errors(json.loads(bare(answer), parse_constant=int)))
        except (ValueError, RecursionError) as error:
            return f"it is not JSON ({error})"
        except Unresolvable as error:
            raise PolicyError(
                f"--output-schema {self._path}: $ref {error.ref!r} must be in that file."
            ) from None
        return f"at {found.json_path}: {found.message[:500]}" if found else None


def bare(answer: str) -> str:
    """The JSON without the code fence that models like to put round it."""
    fenced = re.fullmatch(r"```\w*\n(.*)\n```", answer.strip(), re.DOTALL)
    return fenced[1] if fenced else answer.strip()
