"""Usage: sign.py URL BODY

Prints the Authorization header that botocore gives a PUT to S3, with fixed keys and at a fixed time.
"""

import sys
from datetime import datetime
from unittest.mock import patch

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

url, body = sys.argv[1:]
request = AWSRequest("PUT", url, {"if-match": '"tag"'}, body.encode())
with patch("botocore.auth.get_current_datetime", return_value=datetime.fromisoformat("2027-01-02T03:04:05Z")):
    S3SigV4Auth(Credentials("key", "secret", "token"), "s3", "eu-west-1").add_auth(request)
print(request.headers["Authorization"])
