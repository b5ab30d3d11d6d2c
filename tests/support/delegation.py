"""A scripted model for threads that run side by side. It tells them apart by their first message."""

from tests.support.responses import call, say


def delegate(task, **arguments):
    return call("delegate", task=task, **arguments)


def task_of(request):
    texts = (item["content"][0]["text"] for item in request["input"] if item.get("role") == "user")
    return next(text for text in texts if not text.startswith("<"))


def tasks(scripts):
    """A step for `ResponsesServer` that takes the next of the asking task's steps, and then says "done"."""
    left = {task: list(steps) for task, steps in scripts.items()}

    def step(request):
        steps = left.get(task_of(request))
        found = steps.pop(0) if steps else say("done")
        return found(request) if callable(found) else found

    return step


def outputs_by_task(server):
    return {task_of(r): [item["output"] for item in r["input"] if "output" in item] for r in server.requests}
