"""A store that lets in only what botocore would have signed alike."""

import hashlib
import io
import json
import subprocess
import sys
import tarfile
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

ROLE = {"AccessKeyId": "dummy", "SecretAccessKey": "dummy/+", "Token": "dummy+token=="}
ARCHIVE = io.BytesIO()
tarfile.open(fileobj=ARCHIVE, mode="w:gz").close()


class Store(BaseHTTPRequestHandler):
    def is_signed(self):
        headers = {k: v for k, v in self.headers.items() if k.lower().startswith("x-amz-")}
        request = AWSRequest("GET", f"http://{self.headers['host']}{self.path}", headers)
        request.context["timestamp"] = self.headers["x-amz-date"]
        auth = S3SigV4Auth(Credentials(*ROLE.values()), "s3", "eu-west-1")
        text = auth.string_to_sign(request, auth.canonical_request(request))
        expected = (
            f"AWS4-HMAC-SHA256 Credential={auth.scope(request)}, "
            f"SignedHeaders={auth.signed_headers(auth.headers_to_sign(request))}, "
            f"Signature={auth.signature(text, request)}"
        )
        has_token = self.headers["x-amz-security-token"] == ROLE["Token"]
        return has_token and self.headers["authorization"] == expected

    def do_GET(self):
        bodies = {"role": json.dumps(ROLE).encode(), "code.tar.gz": ARCHIVE.getvalue()}
        self.send_response(200 if self.path == "/role" or self.is_signed() else 403)
        self.end_headers()
        self.wfile.write(bodies.get(self.path.split("/")[-1], b"echo hello\n"))


def fetch_with(program):
    server = HTTPServer(("127.0.0.1", 0), Store)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}"
    digest = hashlib.sha256(ARCHIVE.getvalue()).hexdigest()[:32]
    with tempfile.TemporaryDirectory() as copy:
        env = {
            "AWS_CONTAINER_CREDENTIALS_FULL_URI": f"{url}/role",
            "OPWEAVE_FETCH": f"{url}/team/a%20b/{digest}/ eu-west-1 jobs/x/x.0.sh",
            "OPWEAVE_CODE": copy,
        }
        subprocess.run([sys.executable, program], env=env, check=True)
