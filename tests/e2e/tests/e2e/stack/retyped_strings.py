"""Prints each string of a template that SAM writes unquoted and a YAML parser may read as another type."""

import json
import re
import sys
from pathlib import Path

import yaml
from samcli.yamlhelper import yaml_dump

# What YAML 1.1, YAML 1.2 or SnakeYAML read as a boolean, null or a number.
NOT_TEXT = re.compile(
    r"""y|n|yes|no|on|off|true|false|null|~|[-+]?\.(inf|nan)
    |[-+]?0[box][0-9a-f_]+
    |[-+]?(\.[0-9_]+|[0-9_]+(\.[0-9_]*)?)(e[-+]?[0-9]+)?""",
    re.IGNORECASE | re.VERBOSE,
)

template = json.loads(Path(sys.argv[1]).read_text())
written = yaml_dump(template)
assert yaml.safe_load(written) == template


def check(value, node):
    if isinstance(value, dict):
        for key, child in node.value:
            check(key.value, key)
            check(value[key.value], child)
    elif isinstance(value, list):
        for item, child in zip(value, node.value, strict=True):
            check(item, child)
    elif isinstance(value, str) and node.style is None and NOT_TEXT.fullmatch(value):
        print(value)


check(template, yaml.compose(written))
