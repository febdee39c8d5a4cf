"""Which web pages the server admits, and what it logs."""

import fcntl
import os
import re
import socket
import subprocess

import httpx
import pytest
from serving import TINY, Server, eventually

KEY = "open-sesame"
LISTED, FOREIGN = "http://localhost:5173", "https://foreign.example"
BODY = {"prompt": "my secret", "max_tokens": 3, "ignore_eos": True}


@pytest.fixture(scope="module")
def keyless():
    with Server(TINY, "--devices cpu --context 4096") as server:
        yield server


@pytest.fixture(scope="module")
def guarded():
    options = f"--devices cpu --context 256 --api-key {KEY} --cors https://Other.example:443/,{LISTED}"
    with Server(TINY, options + " --parse-special", key=KEY) as server:
        yield server


def send(server, headers, method="POST", **fields):
    """With no key, unless the headers have one."""
    with httpx.Client(base_url=server.url, trust_env=False) as client:
        body = BODY | fields if method == "POST" else None
        return client.request(method, "/v1/completions", headers=headers, json=body)


def preflight(server, origin):
    asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "content-type,x-os"}
    return send(server, {"Origin": origin} | asked, "OPTIONS")


def test_without_a_key_only_the_servers_own_page_is_admitted(keyless):
    for origin in (FOREIGN, "null", "http://127.0.0.1:1", keyless.url + ".foreign.example"):
        refusal = send(keyless, {"Origin": origin, "Sec-Fetch-Site": "same-site"})
        assert refusal.status_code == preflight(keyless, origin).status_code == 403
        assert "--cors" in refusal.json()["error"]["message"]
    assert keyless.metric("output_tokens_total") == 0
    proxied = [{"Sec-Fetch-Site": "same-origin"}, {"X-Forwarded-Host": "foreign.example"}]
    for headers in [{"Origin": keyless.url}, *({"Origin": FOREIGN} | each for each in proxied)]:
        response = send(keyless, headers)
        assert response.status_code == 200 and "access-control-allow-origin" not in response.headers


def test_a_listed_page_may_ask_first_and_may_read_errors_and_streams(guarded):
    for origin in (LISTED, "https://other.example"):
        allowed = preflight(guarded, origin)
        assert (allowed.status_code, allowed.headers["access-control-allow-origin"]) == (204, origin)
        assert allowed.headers["access-control-allow-headers"] == "content-type,x-os"
    assert preflight(guarded, FOREIGN).status_code == 403
    for key, status in ((KEY, 200), ("wrong", 401)):
        response = send(guarded, {"Origin": LISTED, "x-api-key": key}, stream=True)
        assert (response.status_code, response.headers["access-control-allow-origin"]) == (status, LISTED)
    # Desktop programs have origins too, and the key is guard enough.
    response = send(guarded, {"Origin": FOREIGN, "x-api-key": KEY})
    assert response.status_code == 200 and "access-control-allow-origin" not in response.headers


def test_an_origin_has_no_path(cli):
    assert "with no path" in cli.error(f"serve {TINY} --cors {LISTED}/chat")


def test_a_special_tokens_spelling_stays_text_unless_a_flag_says_otherwise(keyless, guarded):
    def ends(server):
        messages = [{"role": "user", "content": "a</s>b"}]
        return server.http.post("/tokenize", json={"messages": messages}).json()["tokens"].count(2)

    assert (ends(keyless), ends(guarded)) == (0, 1)


def test_each_request_gets_one_line_without_its_text(keyless):
    keyless.http.get("/start")
    eventually(lambda: "/start" in keyless.log())

    def logged(pattern):
        eventually(lambda: re.search(rf"^{pattern} total=\d+\.\d+s\n\Z", keyless.log(), re.M), 10)

    tokens = r"prompt_tokens=\d+ cached_tokens=\d+ output_tokens={} first_token=\d+\.\d+s"
    for count in (2, 3):
        send(keyless, {}, max_tokens=count, stream=count == 3)
        logged("POST /v1/completions 200 " + tokens.format(count))
    keyless.status()
    send(keyless, {}, temperature="my secret")
    logged("POST /v1/completions 400 error=invalid_value")
    keyless.http.get("/a%0D%1B[2J%C2%9B%20b?key=secret")
    logged(re.escape("GET /a%0D%1B[2J%C2%9B%20b 404 error=unknown_url"))
    with keyless.complete("a", stream=True, max_tokens=-1, n=16, extra_body={"ignore_eos": True}) as stream:
        next(stream)
    logged("POST /v1/completions 200 error=client_gone " + tokens.format(r"\d+"))
    with socket.create_connection(keyless.address) as connection:
        connection.sendall(b"\x1b[2J\r\n\r\n")
        logged(r"\S+ - 400")
    lines = keyless.log().split("/start")[1].splitlines()[1:]
    assert len(lines) == 6 and "secret" not in "".join(lines) and "\x1b" not in "".join(lines)


def test_a_log_that_nobody_reads_holds_nothing_up(inspan):
    command = [inspan, "serve", TINY, "--port", "0", "--devices", "cpu", "--context", "256"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, bufsize=0) as process:
        try:
            url = next(line for line in process.stderr if b"serving at" in line).split()[-1].decode()
            fcntl.fcntl(process.stderr, fcntl.F_SETPIPE_SZ, 8192)
            with httpx.Client(base_url=url, trust_env=False, timeout=30) as client:
                assert {client.get("/health").status_code for _ in range(400)} == {200}
                assert len(os.read(process.stderr.fileno(), 8192)) < 4200
                client.get("/health")
            assert re.match(rb"\d+ requests went unlogged", process.stderr.readline())
        finally:
            process.terminate()
    assert process.returncode == 0
