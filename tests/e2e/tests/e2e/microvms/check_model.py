"""Usage: check_model.py <EXCHANGES

Prints each way in which the requests and replies break botocore's model of Lambda MicroVMs, then the operations seen.
"""

import json
import re
import sys
from urllib.parse import parse_qsl, unquote, urlsplit

import botocore.session

MODEL = botocore.session.get_session().get_service_model("lambda-microvms")
TYPES = {"string": str, "integer": int, "boolean": bool, "timestamp": int | float, "list": list}


def faults(shape, value, path):
    """botocore's own validator checks neither maxima, patterns nor enumerations."""
    if not isinstance(value, TYPES.get(shape.type_name, dict)):
        yield f"{path} is not a {shape.type_name}"
        return
    limits = shape.metadata
    size = len(value) if isinstance(value, str | list | dict) else value
    if not limits.get("min", size) <= size <= limits.get("max", size):
        yield f"{path} is out of range"
    if value not in limits.get("enum", [value]) or not re.search(limits.get("pattern", ""), str(value)):
        yield f"{path} may not be {value}"
    if shape.type_name == "structure":
        yield from (f"{path}.{name} is missing" for name in shape.required_members if name not in value)
        yield from (f"{path}.{name} is unknown" for name in value.keys() - shape.members.keys())
        for name in value.keys() & shape.members.keys():
            yield from faults(shape.members[name], value[name], f"{path}.{name}")
    elif shape.type_name == "list":
        for item in value:
            yield from faults(shape.member, item, f"{path}[]")
    elif shape.type_name == "map":
        for key, item in value.items():
            yield from faults(shape.key, key, f"{path}.{key}")
            yield from faults(shape.value, item, f"{path}.{key}")


def parse(exchange):
    """Returns the operation, and its input gathered from the path, the query and the body."""
    url = urlsplit(exchange["uri"])
    for operation in map(MODEL.operation_model, MODEL.operation_names):
        route = re.sub(r"\{(\w+)\}", r"(?P<\1>[^/]+)", operation.http["requestUri"])
        if operation.http["method"] == exchange["method"] and (path := re.fullmatch(route, url.path)):
            query = {name: int(text) if name == "maxResults" else text for name, text in parse_qsl(url.query)}
            labels = {name: unquote(text) for name, text in path.groupdict().items()}
            return operation, labels | query | (exchange["request"] or {})
    sys.exit(f"no operation is {exchange['method']} {url.path}")


def check(exchange):
    operation, request = parse(exchange)
    yield from faults(operation.input_shape, request, operation.name)
    replies = {error.name: (error, error.metadata["error"]["httpStatusCode"]) for error in operation.error_shapes}
    replies[None] = (operation.output_shape, operation.http["responseCode"])
    shape, status = replies[exchange["error_type"]]
    if exchange["status"] != status:
        yield f"{operation.name} has status {exchange['status']}"
    yield from faults(shape, exchange["reply"], f"{operation.name}'s reply")


exchanges = json.load(sys.stdin)
print(*(fault for exchange in exchanges for fault in check(exchange)), sep="\n", end="")
print(*sorted({parse(exchange)[0].name for exchange in exchanges}), file=sys.stderr, end="")
