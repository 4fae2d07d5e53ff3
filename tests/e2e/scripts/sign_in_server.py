# This follows the text of model.py. It serves the model over TLS on 443, to those who have the key or the newest access
# token, and renews OAuth logins. A refresh token works once. All real credentials have REAL in them.
import base64, ssl, time, urllib.parse

REAL = "Re4lCr3dential"
KEY = f"sk-ant-api03-{REAL}0123456789abcdefghij"
renewals, expired = 0, False


def token(kind):
    """A JSON web token with the claims that Codex reads."""
    account = {"chatgpt_account_id": "account-1", "chatgpt_plan_type": "plus"}
    claims = {"exp": int(time.time()) + 86400, "serial": renewals, "https://api.openai.com/auth": account}
    parts = [base64.urlsafe_b64encode(json.dumps(part).encode()).decode().rstrip("=") for part in [{"alg": "RS256"}, claims]]
    return ".".join([*parts, f"{REAL}{kind}{renewals:020}"])


def issue():
    global tokens
    tokens = {"access_token": token("access"), "id_token": token("identity"), "refresh_token": f"1//{REAL}refresh{renewals:020}"}
    with open("../tmp/tokens.json", "w") as file:
        json.dump(tokens, file)


class SigningIn(Handler):
    def answer(self, status, value):
        body = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def note(self, what):
        with open("../tmp/served.log", "a") as log:
            print(self.headers["Host"], what, file=log)

    def renew(self):
        global renewals, expired
        body = self.rfile.read(int(self.headers["Content-Length"])).decode()
        asked = json.loads(body) if body.startswith("{") else dict(urllib.parse.parse_qsl(body))
        if asked.get("refresh_token") != tokens["refresh_token"]:
            self.note("refused a renewal")
            return self.answer(400, {"error": "invalid_grant", "error_description": asked.get("refresh_token")})
        renewals, expired = renewals + 1, False
        issue()
        self.note("renewed")
        time.sleep(float(asked.get("delay", 0)))
        self.answer(200, {**tokens, "expires_in": 86400, "token_type": "Bearer", "scope": "user:inference user:profile"})

    def do_POST(self):
        global expired
        if self.path.endswith("/token"):
            return self.renew()
        if self.path == "/expire":
            expired = True
            return self.answer(200, {})
        names = ["Authorization", "X-Api-Key", "X-Goog-Api-Key"]
        given = [self.headers.get(name, "").removeprefix("Bearer ") for name in names]
        if KEY not in given and (expired or tokens["access_token"] not in given):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            return self.answer(401, {"type": "error", "error": {"type": "authentication_error", "message": "token expired"}})
        self.note("accepted")
        super().do_POST()

    def do_GET(self):
        if "/accounts/check" not in self.path:
            return self.answer(404, {})
        account = {"id": "account-1", "workspace_backend_origin": "https://chatgpt.com", "account_routing_override": "NO_CONSTRAINT"}
        self.answer(200, {"accounts": [account]})


issue()
server = ThreadingHTTPServer(("", 443), SigningIn)
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("../tmp/server.pem")
server.socket = context.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
print("ready", flush=True)
server.serve_forever()
