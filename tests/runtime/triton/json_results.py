import json


def to_json_object(result, source):
    """Return `result` for `source` as the command's --json option prints it, parsed again."""
    return json.loads(json.dumps({"source": source, **result.as_dict()}))
