"""Usage: same_as_sam.py SAM_TEMPLATE CDK_TEMPLATE

Fails unless SAM's template, after AWS's transform, has the resources and outputs of CDK's.
"""

import difflib
import json
import re
import sys
from pathlib import Path

from samtranslator.translator.transform import transform


def transformed(template):
    for resource in template["Resources"].values():
        for uri in resource["Properties"].keys() & {"CodeUri", "ContentUri"}:
            resource["Properties"][uri] = "s3://uploaded/code"
    # SAM appends a hash of its content to a layer's logical id.
    text = json.dumps(transform(template, {}, None))
    return json.loads(re.sub(r"ConfigLayer[0-9a-f]{10}", "ConfigLayer", text))


def literal_joins_done(value):
    """CDK joins literals by itself."""
    match value:
        case {"Fn::Join": [glue, [only]]}:
            return only
        case {"Fn::Join": [glue, parts]} if all(isinstance(part, str) for part in parts):
            return glue.join(parts)
    return value


def comparable(template):
    """Without what only says which tool made the stack and where it uploaded the code."""
    resources = {name: r for name, r in template["Resources"].items() if r["Type"] != "AWS::CDK::Metadata"}
    for resource in resources.values():
        resource.pop("Metadata", None)
        resource.setdefault("DeletionPolicy", "Delete")
        properties = resource.setdefault("Properties", {})
        if properties.get("Tags") == [{"Key": "lambda:createdBy", "Value": "SAM"}]:
            del properties["Tags"]
        for code in properties.keys() & {"Code", "Content"}:
            properties[code] = sorted(properties[code])
    text = json.dumps({"Resources": resources, "Outputs": template["Outputs"]})
    return json.dumps(json.loads(text, object_hook=literal_joins_done), indent=1, sort_keys=True).splitlines()


sam, cdk = (json.loads(Path(path).read_text()) for path in sys.argv[1:])
differences = difflib.unified_diff(comparable(transformed(sam)), comparable(cdk), "SAM", "CDK", lineterm="")
sys.exit("\n".join(differences) or None)
