# Unpacks the job's code in OPWEAVE_CODE, and prints the rest of the container's script.
# OPWEAVE_FETCH holds the URL of the archive's folder in S3, its region, and the script's name.
#
# It signs its calls as the job's role. A signed link would expire with the launcher's session, and
# would show the code to anybody who may describe the job.
import hashlib
import hmac
import json
import os
import shutil
import sys
import tarfile
import tempfile
import time
from urllib import error, parse, request

folder, region, script = os.environ["OPWEAVE_FETCH"].split()


def credentials() -> "list[str]":
    path = os.getenv("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI")
    url = "http://169.254.170.2" + path if path else os.getenv("AWS_CONTAINER_CREDENTIALS_FULL_URI")
    if not url:
        names = ["ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "SESSION_TOKEN"]
        return [os.getenv("AWS_" + name, "") for name in names]
    found = json.load(request.build_opener(request.ProxyHandler({})).open(url, timeout=30))
    return [found["AccessKeyId"], found["SecretAccessKey"], found["Token"]]


def signed(name: str) -> request.Request:
    key_id, secret, token = credentials()
    url, now = parse.urlsplit(folder + name), time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    body = "UNSIGNED-PAYLOAD"
    headers = {"host": url.netloc, "x-amz-content-sha256": body, "x-amz-date": now}
    if token:
        headers["x-amz-security-token"] = token
    names, scope = ";".join(headers), f"{now[:8]}/{region}/s3/aws4_request"
    lines = ["GET", url.path, "", *map(":".join, headers.items()), "", names, body]
    digest = hashlib.sha256("\n".join(lines).encode()).hexdigest()
    key = b"AWS4" + secret.encode()
    for part in [*scope.split("/"), f"AWS4-HMAC-SHA256\n{now}\n{scope}\n{digest}"]:
        key = hmac.new(key, part.encode(), "sha256").digest()
    fields = f"Credential={key_id}/{scope}, SignedHeaders={names}, Signature={key.hex()}"
    headers["authorization"] = "AWS4-HMAC-SHA256 " + fields
    return request.Request(url.geturl(), headers=headers)


def fetch() -> bytes:
    copy, digest = os.environ["OPWEAVE_CODE"], hashlib.sha256()
    text: bytes = request.urlopen(signed(script), timeout=60).read()
    with tempfile.TemporaryFile(dir=copy) as file:
        shutil.copyfileobj(request.urlopen(signed("code.tar.gz"), timeout=60), file)
        file.seek(0)
        for block in iter(lambda: file.read(1 << 20), b""):
            digest.update(block)
        if not folder.endswith(digest.hexdigest()[:32] + "/"):
            raise OSError("the archive is not the one that was packed")
        file.seek(0)
        with tarfile.open(fileobj=file) as tar:
            tar.extraction_filter = lambda member, _: member
            for member in tar:
                member.mode &= 0o755
                tar.extract(member, copy)
    return text


for pause in (1, 2, 4, 8, 0):
    try:
        sys.stdout.buffer.write(fetch())
        break
    except Exception as cause:
        is_final = isinstance(cause, error.HTTPError) and cause.code in (403, 404)
        if is_final or not pause:
            print("opweave: cannot fetch the code from", folder, "-", cause, file=sys.stderr)
            sys.exit(126 if is_final else 1)
        time.sleep(pause)
